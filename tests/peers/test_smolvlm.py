"""A real vision model: it must see what is drawn, and score it as Transformers does."""

import numpy as np
import pytest

from scorer import Scorer
from support import vision

pytestmark = [pytest.mark.peers, pytest.mark.timeout(900)]

PICTURES = [("Red", "Circle"), ("Blue", "Square"), ("Green", "Triangle")]
QUESTIONS = {
    "What colour is the shape? Answer with one word.": [" Red", " Blue", " Green", " Yellow"],
    "What shape is this? Answer with one word.": [" Circle", " Square", " Triangle", " Star"],
}


def transformers_scores(folder, pictures):
    """For each picture and question: on llama.cpp's prompt, and on Transformers' own."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoTokenizer

    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    around = "<fake_token_around_image>"
    as_transformers = f"{around}<global-img>{'<image>' * 64}{around}"
    # llama.cpp shows even a single tile before the overview, and the template takes it for text.
    as_llama_cpp = f" {around}<row_1_col_1>{'<image>' * 64}\n\n{as_transformers}"
    for picture in pictures:
        pixels = torch.tensor(np.asarray(picture)).permute(2, 0, 1)[None] / 127.5 - 1
        with torch.no_grad():
            seen = model.model.connector(model.model.vision_model(pixels).last_hidden_state)[0]
            for question, labels in QUESTIONS.items():
                found = []
                for image, tiles in ((as_llama_cpp, 2), (as_transformers, 1)):
                    text = f"<|im_start|>User:{image}{question}<end_of_utterance>\nAssistant:"
                    ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False))
                    embedded = model.get_input_embeddings()(ids)
                    embedded[ids == model.config.image_token_id] = seen.repeat(tiles, 1)
                    row = model(inputs_embeds=embedded[None]).logits[0, -1].log_softmax(-1)
                    tokens = (tokenizer.encode(one, add_special_tokens=False) for one in labels)
                    found.append([row[token].item() for (token,) in tokens])
                yield found


def test_pictures_are_classified_as_in_transformers():
    folder, model, projector = vision.smolvlm()
    pictures = [vision.drawn(colour, shape.lower(), (512, 512)) for colour, shape in PICTURES]
    ours = []
    with Scorer(model, mmproj=projector) as scorer:
        for picture, truths in zip(pictures, PICTURES, strict=True):
            for (question, labels), truth in zip(QUESTIONS.items(), truths, strict=True):
                chat = [vision.user({"type": "image", "image": picture}, question)]
                (found,) = scorer.score_labels([chat], labels)
                print(truth, np.round(found.probabilities, 3), f"mass {found.mass:.2f}")
                assert labels[np.argmax(found.probabilities)] == f" {truth}"
                ours.append(found.logprobs)
    distances = abs(np.array([*transformers_scores(folder, pictures)]) - np.array(ours)[:, None])
    print("mean and largest distance:", distances.mean((0, 2)), distances.max((0, 2)))
    assert distances[:, 0].max() < 0.03
