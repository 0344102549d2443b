import pytest
import torch

from tests import support
from tests.tasks.grounding.tiny import TINY


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of a tiny run."""
    folder = tmp_path_factory.mktemp("grounding") / "run"
    support.run("train", *TINY["grounding"], f"run.dir={folder}").succeeded()
    return folder


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    """The folder of a Hugging Face model with five narrow layers."""
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "red", "square", "circle", "on", "left", "right"]
    (folder / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 8, "num_hidden_layers": 5, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_siglip(tmp_path_factory):
    """The folder of a SigLIP model with two narrow layers a tower."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    folder = tmp_path_factory.mktemp("siglip")
    words = ["<pad>", "<eos>", "<unk>", "the", "red", "blue", "square", "circle", "on", "left", "right"]
    pieces = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    pieces.post_processor = tokenizers.processors.TemplateProcessing("$A <eos>", special_tokens=[("<eos>", 1)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, pad_token="<pad>").save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    text = sizes | {"vocab_size": len(words), "max_position_embeddings": 24, "bos_token_id": None, "eos_token_id": 1}
    config = transformers.SiglipConfig(text_config=text, vision_config=sizes | {"image_size": 64, "patch_size": 16})
    torch.manual_seed(0)
    transformers.SiglipModel(config).save_pretrained(folder)
    return folder
