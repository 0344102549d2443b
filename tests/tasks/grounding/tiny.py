"""The smallest run of this task, which the tests of the engine also use."""

import pytest
import torch

from tests.support import DataSet, Habits

# 5 batches an epoch, and 13 validation images, which neither 2 nor 3 devices divide.
TINY = {
    "grounding": [
        "recipe=grounding/demo",
        "data.demo=18",
        "data.batch_size=12",
        "data.val_batch_size=4",
        "data.warp=true",
        "data.jitter=0.4",
        "data.lighting=0.1",
        # With 8 channels, the backward pass of a strided 1x1 convolution crashes torch 2.14 on a CPU at 256 pixels.
        "model.backbone_args.channels=[16,16,16,16]",
        "model.width=8",
        "model.text_width=8",
        "trainer.max_epochs=2",
    ]
}
PREDICT = {"grounding": ["--phrase", "the red square"]}


class Squares(torch.utils.data.Dataset):
    def __init__(self, height=64, width=64):
        self.size = height, width

    def __len__(self):
        return 23

    def __getitem__(self, index):
        image, x, y = torch.zeros(3, *self.size), 2 + index, 30 - index
        image[index % 2, y : y + 24, x : x + 20] = 1
        return image, f"the {('red', 'green')[index % 2]} square", [x, y, x + 20, y + 24]


class Pyramid(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fine, self.coarse = torch.nn.Conv2d(3, 4, 8, 8), torch.nn.Conv2d(4, 6, 4, 4)

    def forward(self, images):
        fine = self.fine(images).relu()
        return {"fine": fine, "coarse": self.coarse(fine)}


HABITS = {"grounding": Habits(Squares, Pyramid, {"box_weight": 2.0, "score_shuffled": False}, {"image_size": 96})}


def write_siglip(folder):
    """A SigLIP model with two narrow layers a tower."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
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


def write_table(root, images):
    rows = ["image,phrase,x1,y1,x2,y2"]
    for name, (image, label) in images.items():
        image.save(root / f"{name}.png")
        rows += [f"{name}.png,thing {label},{8 + label},8,40,40", f"{name}.png,the other,30,30,60,50"]
    (root / "annotations.csv").write_text("\n".join(rows))


DATA_SETS = {"grounding": DataSet(write_table, lambda samples: samples.split.names())}
