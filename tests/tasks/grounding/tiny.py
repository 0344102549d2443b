"""The smallest run of this task, which the tests of the engine also use."""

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
        "model.backbone_args.channels=[8,8,16,16]",
        "model.width=8",
        "model.text_width=8",
        "trainer.max_epochs=2",
    ]
}
PREDICT = {"grounding": ["--phrase", "the red square"]}
