"""File names and graph names of an export. The scorer imports this, so it must not need PyTorch."""

FORMAT = "recloop-export"
VERSION = 1

MANIFEST_FILE = "export.json"
GRAPH_FILE = "model.onnx"
WEIGHTS_FILE = "weights.safetensors"
FEATURES_DIRECTORY = "features"
CHECKSUMMED_FILES = (GRAPH_FILE, WEIGHTS_FILE)

INPUT_NAMES = ("numbers", "ids", "offsets")
OUTPUT_NAME = "score"

MISSING_EXTRA_MESSAGE = "exported models need the extra recloop-sparse[export]"
