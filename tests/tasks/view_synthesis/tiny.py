"""The smallest runs of these tasks, which the tests of the engine also use."""

from pathlib import Path

# 5 batches an epoch, and 7 validation samples, which neither 2 nor 3 devices divide.
_SHARED = [
    "data.demo=35",
    "data.batch_size=6",
    "data.val_batch_size=3",
    "trainer.max_epochs=2",
    "trainer.check_val_every_n_epoch=1",
]
TINY = {
    # Phase 2 starts at step 3, and phase 3 at step 7.
    "view_synthesis": [
        "recipe=view_synthesis/demo",
        *_SHARED,
        "model.planes=2",
        "model.width=0.03",
        "model.backbone_args.channels=[8,8,8,8]",
        "model.phases=[0.3,0.7]",
    ],
    "inpainting": ["recipe=inpainting/demo", *_SHARED, "model.width=2", "model.blocks=1"],
}
# A square map fits a photo of any shape, and spares the download of a depth model.
_MAP = ["--disparity", str(Path(__file__).with_name("slope.pgm"))]
PREDICT = {"view_synthesis": _MAP, "inpainting": _MAP}
