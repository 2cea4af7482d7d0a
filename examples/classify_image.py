"""Classify an image with a compiled model of transformers, and print the five likeliest labels.

    python examples/classify_image.py cat.jpg

It needs torch, transformers and Pillow.
"""

import argparse

import numpy as np
import torch
import transformers
from PIL import Image, ImageOps

from tensorir import graph

# ImageNet's usual preprocessing: the central 87.5%, at 224 by 224, normalised by channel.
SIZE, CROP = 224, 0.875
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def preprocess(image, size=SIZE):
    image = ImageOps.exif_transpose(image).convert("RGB")
    whole = round(size / CROP)
    image = ImageOps.crop(ImageOps.fit(image, (whole, whole)), (whole - size) // 2)
    pixels = (np.asarray(image)[:size, :size] / 255 - MEAN) / STD
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)


def compile_classifier(model, size=SIZE):
    def probabilities(pixels):
        return model(pixels).logits.softmax(-1)

    model.eval()
    return graph.build(graph.from_torch(probabilities, torch.zeros(1, 3, size, size)))


def classify(classifier, labels, image, count=5):
    """The likeliest labels, each with its probability."""
    (probabilities,) = classifier(preprocess(image, classifier.inputs[0].shape[-1]))
    best = np.argsort(-probabilities[0])[:count]
    return [(labels[index], float(probabilities[0, index])) for index in best]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image")
    parser.add_argument("--model", default="microsoft/resnet-50")
    options = parser.parse_args()
    try:
        image = Image.open(options.image)
    except OSError as error:
        parser.error(str(error))

    kind = transformers.AutoModelForImageClassification
    model = kind.from_pretrained(options.model, dtype=torch.float32)
    for label, probability in classify(compile_classifier(model), model.config.id2label, image):
        print(f"{probability:6.1%}  {label}")


if __name__ == "__main__":
    main()
