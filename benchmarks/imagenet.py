"""Classification, beside timm's loader feeding a plain loop."""

from functools import partial

from benchmarks import peers, photos
from benchmarks.case import Case


def cases(cuda: bool) -> list[Case]:
    def case(
        name: str, batch: int, *overrides: str, target: float | None = None, whole: bool = False, **files: object
    ) -> Case:
        # A set of ImageNet's size is decoded every time, so these are too.
        settings = ["data.cache_gb=0", f"data.batch_size={batch}", *overrides]
        if not any(setting.startswith("recipe=") for setting in settings):
            settings.append("recipe=imagenet/scratch")
        write, extras = partial(photos.write, **files), partial(peers.loader_rates, peers.timm_loader)
        count = batch * (40 if cuda else 10)
        return Case(
            name,
            settings,
            write,
            count,
            photos.images,
            {},
            target if cuda else None,
            peers.timm_rate,
            extras,
            whole=whole,
        )

    batch, heavy = (256, 256) if cuda else (32, 12)
    small = ["recipe=imagenet/cifar10", "data.cache_gb=null"]
    return [
        case("imagenet, ResNet-18", batch, target=10_000, whole=True),
        case("imagenet, ResNet-18, pack of 320", batch, "data.pack_size=320", target=14_000),
        case("imagenet, ResNet-50", heavy, "model.backbone=resnet50", target=5500),
        case("imagenet, v2", heavy, "recipe=imagenet/v2"),
        case("imagenet, cifar10", 512 if cuda else 128, *small, target=50_000 / 0.8, sizes=((32, 32),)),
        case("imagenet, ViT-Ti, PNG, batch 13", 13, "model.backbone=vit_tiny_patch16_224", ending="png"),
        case("imagenet, 6 megapixels", batch // 4, sizes=((2000, 3000),)),
    ]
