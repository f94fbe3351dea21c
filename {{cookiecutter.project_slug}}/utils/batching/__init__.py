"""The batches of train.py, from a dataset or a stream, as a function of the seed and step."""
