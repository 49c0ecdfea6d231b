"""Builds a large transformers model from its configuration, small and with random weights."""

import copy
from collections.abc import Iterator
from typing import Any

from distrepro.ranks.worker.watching.patching import wrap
from distrepro.vetting.on_ranks.state import RankState

MOST_PARAMETERS = 60_000_000  # with Adam, about a gigabyte on each rank
_LAYERS = 2
_HEAD_WIDTH = 16
_DEPTHS = (
    "num_hidden_layers",
    "num_layers",
    "num_decoder_layers",
    "encoder_layers",
    "decoder_layers",
    "depth",
)
_INNER_WIDTHS = (
    *("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size", "ffn_dim", "d_ff"),
    *("encoder_ffn_dim", "decoder_ffn_dim", "n_inner", "hidden_dim", "ffn_hidden_size"),
)
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")
_FOR_GPUS = ("device_map", "quantization_config", "load_in_4bit", "load_in_8bit", "max_memory")
_NO_FLASH = "FlashAttention needs a GPU, so the model got transformers' default attention."


def install(state: RankState, modeling: Any) -> None:
    base = modeling.PreTrainedModel
    load = base.from_pretrained.__func__

    def initialise(start: Any, model: Any, config: Any, /, *arguments: Any, **keywords: Any) -> None:
        if (before := estimate(config)) > MOST_PARAMETERS and not getattr(config, "_is_shrunk", False):
            state.say(
                f"{type(model).__name__} has about {before / 1e6:,.0f} million parameters, so it was built "
                f"from its configuration with {shrink(config)} and random weights."
            )
        if "flash" in str(getattr(config, "_attn_implementation", None)):
            state.say(_NO_FLASH)
            config._attn_implementation = None
        start(model, config, *arguments, **keywords)

    def from_pretrained(kind: Any, /, *arguments: Any, **keywords: Any) -> Any:
        keywords = {name: value for name, value in keywords.items() if name not in _FOR_GPUS}
        if "flash" in str(keywords.get("attn_implementation")):
            state.say(_NO_FLASH)
            del keywords["attn_implementation"]
        name = arguments[0] if arguments else keywords.get("pretrained_model_name_or_path")
        config = _configuration(kind, name, keywords)
        if estimate(config) <= MOST_PARAMETERS:
            try:
                return load(kind, *arguments, **keywords)
            except OSError as error:
                state.say(f"{kind.__name__} has random weights: {str(error).splitlines()[0]}")
        config.name_or_path = str(name)
        vars(config).pop("quantization_config", None)
        return kind._from_config(config, *arguments[1:]).float().eval()

    wrap(base, "__init__", initialise)
    base.from_pretrained = classmethod(from_pretrained)


def _configuration(kind: Any, name: Any, keywords: dict[str, Any]) -> Any:
    given = keywords.get("config")
    if hasattr(given, "to_dict"):
        return copy.deepcopy(given)
    options = {key: value for key, value in keywords.items() if key != "config"}
    return kind.config_class.from_pretrained(given or name, return_unused_kwargs=True, **options)[0]


def _parts(config: Any) -> Iterator[Any]:
    yield config
    for part in vars(config).values():
        if hasattr(part, "model_type") and hasattr(part, "to_dict"):
            yield from _parts(part)


def _whole(config: Any, *names: str) -> dict[str, int]:
    return {name: value for name in names if type(value := getattr(config, name, None)) is int}


def estimate(config: Any) -> int:
    """From the sizes that nearly every configuration names. It is 0 for one that is not a transformer's."""
    total = 0
    for part in _parts(config):
        width = max(_whole(part, "hidden_size").values(), default=0)
        layers = max(_whole(part, *_DEPTHS).values(), default=0) * (
            1 + getattr(part, "is_encoder_decoder", 0)
        )
        inner = max(_whole(part, *_INNER_WIDTHS).values(), default=4 * width)
        inner = _whole(part, "moe_intermediate_size").get("moe_intermediate_size", inner)
        experts = max([1, *_whole(part, *_EXPERTS).values()])
        matrices = 3 if getattr(part, "hidden_act", "") == "silu" else 2
        tables = 1 if getattr(part, "tie_word_embeddings", True) else 2
        total += layers * width * (4 * width + matrices * inner * experts)
        total += tables * width * max(_whole(part, "vocab_size").values(), default=0)
    return total


def shrink(config: Any) -> str:
    """In place. The width stays if it can, since a script's own layers may count on it."""
    for part in _parts(config):
        part._is_shrunk = True
        for name, layers in _whole(part, *_DEPTHS).items():
            for key, value in list(vars(part).items()):
                if isinstance(value, list) and len(value) == layers and "layer" in key:
                    setattr(part, key, value[:_LAYERS])
            setattr(part, name, min(layers, _LAYERS))
    if estimate(config) <= MOST_PARAMETERS:
        return f"{_LAYERS} layers"
    for part in _parts(config):
        _narrow(part)
    return f"{_LAYERS} narrow layers"


def _narrow(config: Any) -> None:
    """The vocabulary stays for the tokenizer's sake, and 8 heads for tensor parallelism's."""
    sizes = _whole(config, "hidden_size", "num_attention_heads")
    if len(sizes) < 2:
        return
    heads = min(sizes["num_attention_heads"], 8)
    # Rotary tables are laid out for a head's width, so a configuration that describes them keeps it.
    rope = str([value for key, value in vars(config).items() if "rope" in key])
    if "section" in rope or "_factor': [" in rope:
        heads, head_width = (
            2,
            getattr(config, "head_dim", None) or sizes["hidden_size"] // sizes["num_attention_heads"],
        )
    else:
        head_width = _HEAD_WIDTH
    width = heads * head_width
    new = dict.fromkeys(("hidden_size", "word_embed_proj_dim", "embedding_size"), width)
    new |= dict.fromkeys(("head_dim", "d_kv", "rotary_dim"), head_width)
    new |= dict.fromkeys(("num_attention_heads", "num_key_value_heads", "decoder_attention_heads"), heads)
    new |= dict.fromkeys(_INNER_WIDTHS, 2 * width)
    stored = {config.attribute_map.get(name, name): size for name, size in new.items()}
    for name in _whole(config, *stored).keys() & vars(config).keys():
        setattr(config, name, stored[name])
