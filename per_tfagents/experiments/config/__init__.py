"""An experiment's settings: how they are read, combined with a folder's, and checked."""
