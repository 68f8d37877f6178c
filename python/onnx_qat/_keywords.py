"""The keywords of each job. `tests/python/recording/make_keywords.py` writes this file."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from onnx_qat._options import Assignments, PathLike, Setting


class QuantizeKeywords(TypedDict, total=False):
    no_engine_check: bool
    loss_on: str | Sequence[str]
    fix_input: Assignments
    target: Literal["ort", "tensorrt", "qnn"]
    weights: Literal["int8", "uint8", "int4", "uint4", "int2", "uint2", "int16", "uint16", "float8e4m3fn", "none"]
    activations: Literal["int8", "uint8", "int4", "uint4", "int2", "uint2", "int16", "uint16", "float8e4m3fn", "none"]
    per_tensor: bool
    block_size: int
    layer: Assignments
    exclude: str | Sequence[str]
    max_size: Setting
    max_drop: float
    calibration: Literal["minmax", "mse", "percentile", "entropy"]
    percentile: float
    calibration_samples: int
    reduce_range: bool
    accuracy_level: Literal["1", "4"]
    keep_batch_norm: bool
    strict: bool
    classes: Setting
    resize: Setting
    crop: Setting
    letterbox: Setting
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"]
    pixel_range: Setting
    bgr: bool
    mean: float | Sequence[float]
    std: float | Sequence[float]
    flip: bool
    random_crop: Setting
    ignore_label: int | Sequence[int]
    header: bool
    decimal_mark: Literal["point", "comma"]
    label_column: str | Sequence[str]
    skip_column: str | Sequence[str]
    tokenizer: PathLike
    text_column: str | Sequence[str]
    max_length: int
    pack: bool
    pad_token: Setting
    next_token: bool
    no_model_config: bool
    device: Setting
    threads: int
    precision: Literal["f32", "int16", "tf32", "bf16"]


class FinetuneKeywords(TypedDict, total=False):
    report: PathLike
    artifacts: PathLike
    fold_weights: bool
    no_engine_check: bool
    target: Literal["ort", "tensorrt", "qnn"]
    weights: Literal["int8", "uint8", "int4", "uint4", "int2", "uint2", "int16", "uint16", "float8e4m3fn", "none"]
    activations: Literal["int8", "uint8", "int4", "uint4", "int2", "uint2", "int16", "uint16", "float8e4m3fn", "none"]
    per_tensor: bool
    block_size: int
    layer: Assignments
    exclude: str | Sequence[str]
    max_size: Setting
    max_drop: float
    calibration: Literal["minmax", "mse", "percentile", "entropy"]
    percentile: float
    calibration_samples: int
    reduce_range: bool
    accuracy_level: Literal["1", "4"]
    keep_batch_norm: bool
    strict: bool
    loss: Literal["cross-entropy", "mse", "l1", "bce-with-logits", "ctc", "distill", "external"]
    class_axis: int
    ctc_blank: Setting
    loss_on: str | Sequence[str]
    loss_for: Assignments
    distill: Assignments
    class_weights: Setting
    fix_input: Assignments
    distill_weight: float
    extra_output: str | Sequence[str]
    learn_scales: bool
    learn_zero_points: bool
    freeze: str | Sequence[str]
    train: str | Sequence[str]
    train_zeros: bool
    optimizer: Literal["adamw", "sgd"]
    weight_decay: float
    momentum: float
    max_grad_norm: float
    scale_lr_factor: float
    eval_every: int
    epochs: int
    steps: int
    batch_size: int
    lr: float
    schedule: Literal["constant", "linear", "cosine"]
    warmup_steps: int
    no_shuffle: bool
    seed: int
    refit: bool
    reestimate_batch_norm: bool
    average_steps: int
    dampening: float
    keep_best: bool
    metrics: PathLike
    accumulate: int
    save_every: int
    resume: bool
    overwrite: bool
    classes: Setting
    resize: Setting
    crop: Setting
    letterbox: Setting
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"]
    pixel_range: Setting
    bgr: bool
    mean: float | Sequence[float]
    std: float | Sequence[float]
    flip: bool
    random_crop: Setting
    ignore_label: int | Sequence[int]
    header: bool
    decimal_mark: Literal["point", "comma"]
    label_column: str | Sequence[str]
    skip_column: str | Sequence[str]
    tokenizer: PathLike
    text_column: str | Sequence[str]
    max_length: int
    pack: bool
    pad_token: Setting
    next_token: bool
    no_model_config: bool
    device: Setting
    threads: int
    precision: Literal["f32", "int16", "tf32", "bf16"]


class EvalKeywords(TypedDict, total=False):
    batch_size: int
    engine: Literal["onnxruntime"]
    loss: Literal["cross-entropy", "mse", "l1", "bce-with-logits", "ctc", "distill", "external"]
    class_axis: int
    ctc_blank: Setting
    loss_on: str | Sequence[str]
    loss_for: Assignments
    distill: Assignments
    class_weights: Setting
    fix_input: Assignments
    classes: Setting
    resize: Setting
    crop: Setting
    letterbox: Setting
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"]
    pixel_range: Setting
    bgr: bool
    mean: float | Sequence[float]
    std: float | Sequence[float]
    flip: bool
    random_crop: Setting
    ignore_label: int | Sequence[int]
    header: bool
    decimal_mark: Literal["point", "comma"]
    label_column: str | Sequence[str]
    skip_column: str | Sequence[str]
    tokenizer: PathLike
    text_column: str | Sequence[str]
    max_length: int
    pack: bool
    pad_token: Setting
    next_token: bool
    no_model_config: bool
    device: Setting
    threads: int
    precision: Literal["f32", "int16", "tf32", "bf16"]


class InspectKeywords(TypedDict, total=False):
    target: Literal["ort", "tensorrt", "qnn"]
