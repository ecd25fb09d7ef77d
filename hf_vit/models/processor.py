"""The stock processor, less its copies of a whole photo, which cost more than the resizing."""

from typing import Any

import torch
from transformers import ViTImageProcessor as StockProcessor
from transformers.image_utils import is_pil_image, to_numpy_array


# Under the stock name, a config that this class saves also loads without `trust_remote_code`.
class ViTImageProcessor(StockProcessor):
    def process_image(self, image: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = is_pil_image(image) and image.mode == "RGB" and "transparency" not in image.info
        if not is_plain or self.backend != "torchvision":
            return super().process_image(image, *args, **kwargs)
        # The colours stay interleaved, which is also how torch resizes them fastest.
        return torch.from_numpy(to_numpy_array(image)).permute(2, 0, 1).to(kwargs.get("device"))
