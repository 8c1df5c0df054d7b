"""Which samples make each batch. Nothing here touches a device."""
