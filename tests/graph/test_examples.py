"""The examples that compile whole models, on tiny random configurations."""

import numpy as np
import pytest
from support.tools import needs_packages

pytestmark = [pytest.mark.slow, needs_packages("torch", "transformers")]


def test_one_build_generates_the_tokens_of_transformers():
    import generate_text
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=64,
        initializer_range=0.3,
        eos_token_id=None,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    step = generate_text.compile_step(model)
    for prompt in [7], [5, 9, 33, 2, 17, 60, 41]:
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
        tokens = [*generate_text.generate(step, config, prompt, 20)]
        assert prompt + tokens == expected[0].tolist()
        assert len(set(tokens)) > 4
    stopped = [*generate_text.generate(step, config, prompt, 20, stop=[tokens[3]])]
    assert stopped == tokens[: tokens.index(tokens[3]) + 1]


@needs_packages("PIL")
def test_an_image_gets_the_labels_of_transformers():
    import classify_image
    import torch
    import transformers
    from PIL import Image

    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic", num_labels=10
    )
    model = transformers.ResNetForImageClassification(config)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 70, 4), np.uint8))
    classifier = classify_image.compile_classifier(model, size=32)
    labels, probabilities = zip(
        *classify_image.classify(classifier, config.id2label, image), strict=True
    )
    with torch.no_grad():
        logits = model(torch.from_numpy(classify_image.preprocess(image, 32))).logits
    expected = logits[0].softmax(0).topk(5)
    assert list(labels) == [config.id2label[index] for index in expected.indices.tolist()]
    np.testing.assert_allclose(probabilities, expected.values, rtol=1e-4)
