//! Small models, data, and a scratch folder to run the binaries in.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use qat::{Batch, CheckpointState, Device, GenerateOptions, Module};
use qat_graph::{DType, Extent, Graph, Model, Node, Tensor, ValueInfo};
use tempfile::TempDir;

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// The one that `QAT_DEVICE` names, as for the binaries.
pub fn device() -> Device {
    let mut options = qat::DeviceOptions::default();
    options.kind = std::env::var("QAT_DEVICE").map_or(qat::DeviceKind::Auto, |name| name.parse().unwrap());
    Device::new(&options).unwrap()
}

/// A node from its text, such as `y = Gemm x w b` or `a b = Split x`. `_` leaves out an input.
pub fn node(text: &str) -> Node {
    let words: Vec<&str> = text.split_whitespace().map(|word| if word == "_" { "" } else { word }).collect();
    let equals = words.iter().position(|&word| word == "=").unwrap();
    Node::new(words[equals + 1], &words[equals + 2..], &words[..equals])
}

/// A model from the input `x`, of shape `[batch, ..sample]`, to the outputs of its last node.
pub fn model(sample: &[usize], constants: &[(&str, Tensor)], nodes: impl Into<Vec<Node>>) -> Model {
    let nodes = nodes.into();
    let shape = [Extent::Named("batch".into())].into_iter().chain(sample.iter().map(|&size| Extent::Fixed(size)));
    let output = |name: &String| ValueInfo { shape: None, ..ValueInfo::new(name, DType::Float32, []) };
    let graph = Graph {
        inputs: vec![ValueInfo::new("x", DType::Float32, shape)],
        outputs: nodes[nodes.len() - 1].outputs.iter().map(output).collect(),
        initializers: constants.iter().map(|(name, tensor)| (name.to_string(), tensor.clone().into())).collect(),
        nodes,
        ..Graph::default()
    };
    Model { ir_version: 10, opsets: vec![(String::new(), 21)], graph, ..Model::default() }
}

/// With these in place of `x`.
pub fn with_inputs(mut model: Model, inputs: impl IntoIterator<Item = ValueInfo>) -> Model {
    model.graph.inputs = inputs.into_iter().collect();
    model
}

pub fn bytes(model: &Model) -> Vec<u8> {
    qat_onnx::encode(model, "").unwrap().model
}

/// Values between -1 and 1 with no pattern that a test could meet.
pub fn noise(shape: &[usize]) -> Tensor {
    Tensor::from_f32(
        shape,
        (0..shape.iter().product()).map(|at: usize| ((at * at) as f32 * 0.37 + 0.3).sin()).collect(),
    )
}

/// Gives seeded numbers below its argument.
pub fn random(mut state: u64) -> impl FnMut(usize) -> usize {
    move |bound| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % bound
    }
}

/// Seeded values between `-limit` and `limit`.
pub fn uniform(shape: &[usize], limit: f32, seed: u64) -> Tensor {
    let mut below = random(seed);
    Tensor::from_f32(shape, (0..shape.iter().product()).map(|_| limit * (below(20_001) as f32 / 1e4 - 1.0)).collect())
}

pub fn integers(dtype: DType, shape: &[usize], values: &[i64]) -> Tensor {
    Tensor::from_integers(dtype, shape, values.to_vec())
}

pub fn batch(arrays: &[(&str, Tensor)]) -> Batch {
    let add = |batch: Batch, (name, tensor): &(&str, Tensor)| match tensor.dtype().is_float() {
        true => batch.with(name, tensor.shape(), &tensor.to_f32()),
        false => batch.with(name, tensor.shape(), &tensor.to_i64()),
    };
    arrays.iter().try_fold(Batch::new(), add).unwrap()
}

pub fn read_array(file: &Path, name: &str) -> Tensor {
    let info = ValueInfo { shape: None, ..ValueInfo::new(name, DType::Float32, []) };
    qat_data::Dataset::open(file).unwrap().select(&[info]).unwrap().whole().unwrap().remove(0)
}

/// The first output of a model.
pub fn run(model: &Model, inputs: &Batch) -> Vec<f32> {
    let outputs = qat::Model::load(&bytes(model), &device()).unwrap().run(inputs).unwrap();
    outputs.iter().next().unwrap().1.to_f32()
}

/// By relative distance, measured against at least `floor`. NaN never passes.
#[track_caller]
pub fn assert_close(what: &str, actual: &[f32], expected: &[f32], tolerance: f32, floor: f32) {
    let differences: Vec<f32> = actual.iter().zip(expected).map(|(a, b)| a - b).collect();
    let error = norm(&differences) / norm(expected).max(floor).max(1e-30);
    assert!(actual.len() == expected.len() && error <= tolerance, "{what}: off by {error}\n{actual:?}\n{expected:?}");
}

pub fn norm(values: &[f32]) -> f32 {
    values.iter().map(|value| value * value).sum::<f32>().sqrt()
}

pub fn options(change: impl FnOnce(&mut GenerateOptions)) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    change(&mut options);
    options
}

/// A model's artifacts, opened.
pub struct Opened {
    pub folder: TempDir,
    pub summary: qat::Summary,
    pub state: CheckpointState,
    pub module: Module,
}

impl Opened {
    pub fn new<'a>(model: impl Into<qat::ModelSource<'a>>, options: &GenerateOptions) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let summary = qat::generate_artifacts(model, &folder, options).unwrap();
        let state = CheckpointState::load(folder.path().join("checkpoint.safetensors")).unwrap();
        Self { module: Module::on_device(&folder, &state, &device()).unwrap(), folder, summary, state }
    }

    pub fn gradient(&self, name: &str) -> Vec<f32> {
        self.state.gradient(name).unwrap().unwrap().to_f32()
    }

    pub fn parameter(&self, name: &str) -> Vec<f32> {
        self.state.parameter(name).unwrap().to_f32()
    }

    pub fn train(&mut self, batch: &Batch, steps: usize, rate: f32) {
        let mut optimizer = qat::Optimizer::new(&self.module).unwrap();
        optimizer.set_learning_rate(rate);
        for _ in 0..steps {
            self.module.lazy_reset_grad();
            self.module.train_step(batch).unwrap();
            optimizer.step().unwrap();
        }
    }

    pub fn export(&self) -> Model {
        let path = self.folder.path().join("exported.onnx");
        self.module.export_model_for_inferencing(&path, &Default::default()).unwrap();
        qat_onnx::read(&path).unwrap()
    }

    /// The model's first output, as the eval graph computes it.
    pub fn output(&mut self, batch: &Batch) -> Vec<f32> {
        self.module.eval_step(batch).unwrap().outputs.iter().next().unwrap().1.to_f32()
    }
}

/// A folder with the corpus's `ort_defaults` as `model.onnx` and `batch.npz`: 32 features, 10 classes, 8 samples.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        for name in ["model.onnx", "batch.npz"] {
            fs::copy(repository("tests/corpus/ort_defaults").join(name), scratch.path(name)).unwrap();
        }
        scratch
    }

    /// Also has artifacts, in `a`.
    pub fn generated() -> Self {
        let scratch = Self::new();
        scratch.succeeds("qat-gen model.onnx --out a");
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn command(&self, line: &str) -> Command {
        let (program, arguments) = line.split_once(' ').unwrap();
        let mut command =
            Command::new(if program == "qat" { env!("CARGO_BIN_EXE_qat") } else { env!("CARGO_BIN_EXE_qat-gen") });
        command.args(arguments.split(' ')).current_dir(&self.0);
        command
    }

    pub fn call(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    /// Under these arguments of `ulimit`. A write past the limit on files fails, as on a full disk.
    #[cfg(unix)]
    pub fn call_limited(&self, limit: &str, line: &str) -> Output {
        let (inner, script) = (self.command(line), format!("trap '' XFSZ; ulimit {limit}; exec \"$0\" \"$@\""));
        Command::new("sh")
            .args(["-c", &script])
            .arg(inner.get_program())
            .args(inner.get_args())
            .current_dir(&self.0)
            .output()
            .unwrap()
    }

    /// Returns stdout.
    #[track_caller]
    pub fn succeeds(&self, line: &str) -> String {
        let output = self.call(line);
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> serde_json::Value {
        serde_json::from_str(&self.succeeds(line)).unwrap()
    }

    /// Demands exit code 1, a message with all of `parts`, and no change to any file.
    #[track_caller]
    pub fn fails(&self, line: &str, parts: &[&str]) {
        let before = files(self.0.path());
        let output = self.call(line);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && parts.iter().all(|part| message.contains(part)),
            "{line}: {message}"
        );
        assert!(files(self.0.path()) == before, "{line} changed files");
    }
}

/// The name and content of each file below a folder.
pub fn files(folder: &Path) -> Vec<(String, Vec<u8>)> {
    let mut found = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        match path.is_dir() {
            true => found.extend(files(&path)),
            false => found.push((path.file_name().unwrap().to_string_lossy().into(), fs::read(&path).unwrap())),
        }
    }
    found.sort();
    found
}
