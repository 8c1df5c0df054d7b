"""Which samples come when, and how far a loader has come. Nothing here touches a device.

To see how an epoch is planned, begin with stages.py.
"""
