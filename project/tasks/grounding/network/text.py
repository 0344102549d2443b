"""Text encoders. Each maps token ids (N, L), filled up with `PADDING`, to one vector of `width` per phrase."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import nn

from project.engine.backbones import quiet_transformers
from project.errors import UserError
from project.tasks.grounding.words import MAX_TOKENS, PADDING

_AVERAGED_LAYERS = 4


class TextEncoder(nn.Module):
    width: int

    def train(self, mode: bool = True) -> Self:
        """A frozen encoder has no dropout."""
        return super().train(mode and any(parameter.requires_grad for parameter in self.parameters()))


class BiLSTM(TextEncoder):
    """Each direction reads its own ordering of the padded ids, so no length has to come back from the device."""

    def __init__(self, words: int, embedding: int, inputs: int, hidden: int) -> None:
        super().__init__()
        self.width = 2 * hidden
        self.embedding = nn.Embedding(words, embedding)
        self.mapping = nn.Sequential(nn.Dropout(0.5), nn.Linear(embedding, inputs), nn.ReLU())
        self.forwards = nn.LSTM(inputs, hidden, batch_first=True)
        self.backwards = nn.LSTM(inputs, hidden, batch_first=True)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        last = (tokens != PADDING).sum(1)[:, None, None] - 1
        turned = (last - torch.arange(tokens.shape[1], device=tokens.device)[:, None]).clamp(min=0)  # (N, L, 1)
        # Autocast would run cuDNN's LSTM in float16, where gradients need scaling.
        with torch.autocast(tokens.device.type, enabled=False):
            words = self.mapping(self.embedding(tokens.clamp(min=0)))
            states = [self.forwards(words)[0], self.backwards(words.gather(1, turned.expand_as(words)))[0]]
        return torch.cat(states, 2).gather(1, last.expand(-1, 1, self.width))[:, 0]


class Transformer(TextEncoder):
    """A Hugging Face encoder: the mean over its last four layers and a phrase's tokens, scaled as in LBYL-Net."""

    def __init__(self, text: dict[str, Any], pretrained: bool) -> None:
        super().__init__()
        transformers = quiet_transformers()
        config = model_config(text)
        encodes = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING  # for T5, this leaves out the decoder
        kind = transformers.AutoModelForTextEncoding if encodes else transformers.AutoModel
        if pretrained:
            with fetching(text["name"]):
                self.model = kind.from_pretrained(text["name"], config=config, trust_remote_code=False).float()
        else:
            self.model = kind.from_config(config, trust_remote_code=False).float()
        if hasattr(self.model, "pooler"):
            self.model.pooler = None
        if self.model.config.is_encoder_decoder and hasattr(self.model, "decoder"):
            self.model = self.model.get_encoder()
        self.width, self.filler = config.hidden_size, getattr(config, "pad_token_id", None) or 0

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = tokens != PADDING
        result = self.model(tokens.where(mask, self.filler), attention_mask=mask.long(), output_hidden_states=True)
        layers = [*result.hidden_states[1:-1], result.last_hidden_state][-_AVERAGED_LAYERS:]
        states = torch.stack(layers).float().mean(0) / _AVERAGED_LAYERS
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def model_config(description: dict[str, Any]) -> Any:
    # An implementation's name can make transformers fetch code, which a checkpoint must not be able to ask for.
    settings = {key: value for key, value in description["config"].items() if "implementation" not in key}
    return quiet_transformers().AutoConfig.for_model(**settings)


def describe_transformer(name: str) -> dict[str, Any]:
    """All but the weights of a Hugging Face model or folder, as plain values from which it is rebuilt offline."""
    with fetching(name) as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.is_fast:
        raise UserError(f"model.text_encoder: {name} has no tokenizer.json, so no checkpoint can hold its tokenizer.")
    text = {
        "name": name,
        "config": json.loads(getattr(config, "text_config", config).to_json_string(use_diff=False)),
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "most_tokens": min(MAX_TOKENS, tokenizer.model_max_length),
    }
    if config.model_type == "siglip":
        text |= {"most_tokens": config.text_config.max_position_embeddings, "filler": tokenizer.pad_token_id}
    return text


@contextmanager
def fetching(name: str, key: str = "text_encoder") -> Iterator[Any]:
    transformers = quiet_transformers()
    try:
        yield transformers
    except (OSError, ValueError) as error:
        raise UserError(
            f"model.{key}: cannot load {name} ({str(error).strip().splitlines()[0]}). Give a Hugging Face model's "
            "name or its folder. A first use of a name needs a network connection."
        ) from error
