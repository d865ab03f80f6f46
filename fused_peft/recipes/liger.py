"""Applies Liger's kernels to the language model of a vision-language model."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

log = logging.getLogger(__name__)


@contextlib.contextmanager
def patch_language_model(model: Any) -> Iterator[None]:
    """Set `model` to training mode, and use Liger's kernels in its decoder if Liger supports that model type.

    Liger also rebinds names in transformers' modeling module. Those are restored on exit, so that a model loaded
    afterwards is not affected.
    """
    from liger_kernel.transformers import monkey_patch

    # With the `kernels` package installed, a change of mode resets each norm's forward, so it must come first.
    decoder = model.train().get_decoder()
    namespace = vars(sys.modules[type(decoder).__module__])
    originals = dict(namespace)
    try:
        if decoder.config.model_type in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
            log.info("Using Liger's kernels in the language model; --no-liger disables them")
            # The recipe computes logits only at the answer positions, so a fused loss would save little.
            monkey_patch._apply_liger_kernel_to_instance(decoder, fused_linear_cross_entropy=False)
        yield
    finally:
        namespace.update(originals)
