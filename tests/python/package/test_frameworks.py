"""Compares data from PyTorch, pandas and `datasets` with the same data in a file. It needs requirements-torch.txt."""

import json

import numpy as np
import pytest

import onnx_qat
from tests.python.package.test_jobs import ARRAYS, FLOAT, IMAGES, LABELS, weights

pytestmark = pytest.mark.download


@pytest.fixture
def torch():
    import torch

    return torch


def test_loaders_and_tables_score_as_arrays_do(torch):
    import datasets
    import pandas

    tensors = torch.utils.data.TensorDataset(torch.tensor(IMAGES, requires_grad=True), torch.tensor(LABELS))
    frame = pandas.DataFrame(IMAGES).add_prefix("pixel").assign(label=LABELS)
    table = datasets.Dataset.from_dict({**ARRAYS, "file": ["a.png"] * len(LABELS)})
    wanted = onnx_qat.evaluate(FLOAT, ARRAYS)
    for data in (
        tensors,
        torch.utils.data.DataLoader(tensors, batch_size=48, shuffle=True),
        frame,
        frame.to_dict("list"),
        [frame[:100], frame[100:]],
        datasets.Dataset.from_pandas(frame),
        table,
        table.with_format("torch"),
        torch.utils.data.DataLoader(table.with_format("torch"), batch_size=48),
    ):
        scores = onnx_qat.evaluate(FLOAT, data)
        assert (scores["samples"], scores["loss"]) == (400, pytest.approx(wanted["loss"], rel=1e-4))


def test_a_long_loader_in_order_is_read_only_in_part_and_from_end_to_end(torch, tmp_path):
    read = []

    class Long(torch.utils.data.Dataset):
        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            read.append(index)
            return IMAGES[index % len(IMAGES)]

    onnx_qat.quantize(FLOAT, torch.utils.data.DataLoader(Long(), batch_size=100), tmp_path / "a.onnx")
    assert len(read) == len(set(read)) < 30_000 and max(read) > 0.99 * 10**6


def test_finetune_takes_a_loaders_batch_size(torch, tmp_path):
    tensors = torch.utils.data.TensorDataset(torch.tensor(IMAGES), torch.tensor(LABELS))
    options = {"steps": 20, "keep_best": False}
    onnx_qat.finetune(FLOAT, torch.utils.data.DataLoader(tensors, batch_size=10), tmp_path / "a.onnx", **options)
    onnx_qat.finetune(FLOAT, ARRAYS, tmp_path / "b.onnx", batch_size=10, **options)
    assert weights(tmp_path / "a.onnx") == weights(tmp_path / "b.onnx")


def test_texts_score_as_their_file_does(torch, tmp_path):
    import datasets
    import transformers
    from huggingface_hub import hf_hub_download

    from tests.python.recording.networks import Logits, tokens
    from tests.python.recording.record import export

    name = "distilbert/distilbert-base-uncased"
    tokenizer = hf_hub_download(name, "tokenizer.json")
    config = transformers.BertConfig(hidden_size=24, num_hidden_layers=1, intermediate_size=8, initializer_range=1.0)
    model = export(Logits(transformers.BertForSequenceClassification(config)), tokens(2, 8, 30522), 20)
    texts = ['a "fine", warm film', "dull\nand long", "I loved it", "no, thanks"]
    labels = [1, 0, 1, 0]
    rows = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    wanted = onnx_qat.evaluate(model, tmp_path / "rows.jsonl", tokenizer=tokenizer)
    pairs = list(zip(texts, labels, strict=True))
    for data in (
        rows,
        pairs,
        {"text": texts, "label": np.array(labels)},
        datasets.Dataset.from_list(rows),
        torch.utils.data.DataLoader(rows, batch_size=3),
        torch.utils.data.DataLoader(pairs, batch_size=3),
    ):
        assert onnx_qat.evaluate(model, data, tokenizer=tokenizer) == wanted
