"""The input pipeline: sources, parsing, feature encoding and the encoded dataset."""
