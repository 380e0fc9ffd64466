"""From the settings to an open backend: the device, the memory plan and the calibration."""
