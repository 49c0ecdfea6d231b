"""A tokenizer for the tiny models' sixteen tokens."""

from typing import Any

import tokenizers
import transformers

TOKENS = {word: index for index, word in enumerate(["pad", "end", "stop", *"abcdefghijklm"])}


def tokenizer() -> Any:
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(TOKENS, "pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    names = {"pad_token": "pad", "eos_token": "end", "model_input_names": ["input_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **names)
