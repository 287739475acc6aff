"""Several DeepSpeed engines trained as one."""
