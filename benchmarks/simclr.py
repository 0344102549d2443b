"""SimCLR, beside lightly's transform feeding a plain loop."""

from functools import partial

from benchmarks import peers, photos
from benchmarks.case import Case


def cases(cuda: bool) -> list[Case]:
    def case(
        name: str, batch: int, *overrides: str, target: float | None = None, whole: bool = False, **files: object
    ) -> Case:
        # A set of ImageNet's size is decoded every time, so these are too.
        settings = ["data.cache_gb=0", "data.layout=images", f"data.batch_size={batch}", *overrides]
        if not any(setting.startswith("recipe=") for setting in settings):
            settings.append("recipe=simclr/scratch")
        write, extras = partial(photos.write, **files), partial(peers.loader_rates, peers.lightly_loader)
        count = batch * (40 if cuda else 10)
        return Case(
            name,
            settings,
            write,
            count,
            photos.images,
            {},
            target if cuda else None,
            peers.lightly_rate,
            extras,
            whole=whole,
        )

    small = ["recipe=simclr/cifar10", "data.cache_gb=null"]
    return [
        case("simclr, 224 px", 256 if cuda else 16, target=5000, whole=True),
        case(
            "simclr, 480 px", 32 if cuda else 4, "data.image_size=480", "data.blur=1", target=1400, sizes=((480, 640),)
        ),
        case("simclr, cifar10", 512 if cuda else 64, *small, target=50_000 / 1.4, sizes=((32, 32),)),
    ]
