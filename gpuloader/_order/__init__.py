"""Which samples come when, and how far a loader has come. Nothing here touches a device."""
