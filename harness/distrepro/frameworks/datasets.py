"""Hugging Face datasets."""

ENVIRONMENT = {"HF_DATASETS_OFFLINE": "1"}
