"""The bring-up check of a device, one part at a time."""
