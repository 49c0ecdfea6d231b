"""The cases about webdataset."""
