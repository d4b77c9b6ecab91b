"""The store that keeps items on Reverb servers. Only this package imports `reverb`."""
