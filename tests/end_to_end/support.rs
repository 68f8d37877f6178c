//! Helpers for all end-to-end tests: small models, data, opened artifacts, and a scratch folder in
//! which to run the binaries.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use qat::{Batch, CheckpointState, Device, GenerateOptions, Module};
use qat_graph::{DType, Extent, Graph, Model, Node, Tensor, ValueInfo};
use tempfile::TempDir;

/// Returns the path of a file, given relative to the repository's root.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

/// Opens the device that `QAT_DEVICE` names, as the binaries do.
pub fn device() -> Device {
    let mut options = qat::DeviceOptions::default();
    options.kind =
        std::env::var("QAT_DEVICE").map_or(qat::DeviceKind::Auto, |name| name.parse().unwrap());
    Device::new(&options).unwrap()
}

/// Parses a node from text such as `y = Gemm x w b` or `a b = Split x`. `_` leaves out an input.
pub fn node(text: &str) -> Node {
    let words: Vec<&str> = text
        .split_whitespace()
        .map(|word| if word == "_" { "" } else { word })
        .collect();
    let equals = words.iter().position(|&word| word == "=").unwrap();
    Node::new(words[equals + 1], &words[equals + 2..], &words[..equals])
}

/// Builds a model from the input `x`, of shape `[batch, ..sample]`, to its last node's outputs.
pub fn model(sample: &[usize], constants: &[(&str, Tensor)], nodes: impl Into<Vec<Node>>) -> Model {
    let nodes = nodes.into();
    let shape = [Extent::Named("batch".into())]
        .into_iter()
        .chain(sample.iter().map(|&size| Extent::Fixed(size)));
    let output = |name: &String| ValueInfo {
        shape: None,
        ..ValueInfo::new(name, DType::Float32, [])
    };
    let graph = Graph {
        inputs: vec![ValueInfo::new("x", DType::Float32, shape)],
        outputs: nodes[nodes.len() - 1].outputs.iter().map(output).collect(),
        initializers: constants
            .iter()
            .map(|(name, tensor)| (name.to_string(), tensor.clone().into()))
            .collect(),
        nodes,
        ..Graph::default()
    };
    Model {
        ir_version: 10,
        opsets: vec![(String::new(), 21)],
        graph,
        ..Model::default()
    }
}

/// Replaces a model's inputs.
pub fn with_inputs(mut model: Model, inputs: impl IntoIterator<Item = ValueInfo>) -> Model {
    model.graph.inputs = inputs.into_iter().collect();
    model
}

/// Encodes a model as an ONNX file.
pub fn bytes(model: &Model) -> Vec<u8> {
    qat_onnx::encode(model, "").unwrap().model
}

/// Returns fixed, irregular values between -1 and 1.
pub fn noise(shape: &[usize]) -> Tensor {
    Tensor::from_f32(
        shape,
        (0..shape.iter().product())
            .map(|at: usize| ((at * at) as f32 * 0.37 + 0.3).sin())
            .collect(),
    )
}

/// Returns a seeded generator, which gives a number below the bound that it is called with.
pub fn random(mut state: u64) -> impl FnMut(usize) -> usize {
    move |bound| {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % bound
    }
}

/// Returns seeded random values between `-limit` and `limit`.
pub fn uniform(shape: &[usize], limit: f32, seed: u64) -> Tensor {
    let mut below = random(seed);
    Tensor::from_f32(
        shape,
        (0..shape.iter().product())
            .map(|_| limit * (below(20_001) as f32 / 1e4 - 1.0))
            .collect(),
    )
}

/// Builds a tensor of an integer type.
pub fn integers(dtype: DType, shape: &[usize], values: &[i64]) -> Tensor {
    Tensor::from_integers(dtype, shape, values.to_vec())
}

/// Builds a batch from named tensors, as float32 or int64 arrays.
pub fn batch(arrays: &[(&str, Tensor)]) -> Batch {
    let mut batch = Batch::new();
    for (name, tensor) in arrays {
        batch = if tensor.dtype().is_float() {
            batch.with(name, tensor.shape(), &tensor.to_f32()).unwrap()
        } else {
            batch.with(name, tensor.shape(), &tensor.to_i64()).unwrap()
        };
    }
    batch
}

/// Reads one array of a data file, as float32.
pub fn read_array(file: &Path, name: &str) -> Tensor {
    let info = ValueInfo {
        shape: None,
        ..ValueInfo::new(name, DType::Float32, [])
    };
    qat_data::Dataset::open(file)
        .unwrap()
        .select(&[info])
        .unwrap()
        .whole()
        .unwrap()
        .remove(0)
}

/// Runs a model, and returns its first output.
pub fn run(model: &Model, inputs: &Batch) -> Vec<f32> {
    let outputs = qat::Model::load(&bytes(model), &device())
        .unwrap()
        .run(inputs)
        .unwrap();
    outputs.iter().next().unwrap().1.to_f32()
}

/// Asserts that the L2 norm of the difference is at most `tolerance` times that of `expected`, or
/// times `floor` if that is larger. NaN never passes.
#[track_caller]
pub fn assert_close(what: &str, actual: &[f32], expected: &[f32], tolerance: f32, floor: f32) {
    let differences: Vec<f32> = actual.iter().zip(expected).map(|(a, b)| a - b).collect();
    let error = norm(&differences) / norm(expected).max(floor).max(1e-30);
    assert!(
        actual.len() == expected.len() && error <= tolerance,
        "{what}: off by {error}\n{actual:?}\n{expected:?}"
    );
}

/// Returns the L2 norm.
pub fn norm(values: &[f32]) -> f32 {
    values.iter().map(|value| value * value).sum::<f32>().sqrt()
}

/// Returns the default options for generating artifacts, after `change` has edited them.
pub fn options(change: impl FnOnce(&mut GenerateOptions)) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    change(&mut options);
    options
}

/// A model's freshly generated artifacts, opened for training.
pub struct Opened {
    /// The artifact folder.
    pub folder: TempDir,
    /// What generating the artifacts reported.
    pub summary: qat::Summary,
    /// The state that `module` trains, loaded from the initial checkpoint.
    pub state: CheckpointState,
    /// The training and eval graphs, on the tests' device.
    pub module: Module,
}

impl Opened {
    /// Generates a model's artifacts in a temporary folder, and opens them.
    pub fn new<'a>(model: impl Into<qat::ModelSource<'a>>, options: &GenerateOptions) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let summary = qat::generate_artifacts(model, &folder, options).unwrap();
        let state = CheckpointState::load(folder.path().join("checkpoint.safetensors")).unwrap();
        Self {
            module: Module::on_device(&folder, &state, &device()).unwrap(),
            folder,
            summary,
            state,
        }
    }

    /// Returns a parameter's accumulated gradient.
    pub fn gradient(&self, name: &str) -> Vec<f32> {
        self.state.gradient(name).unwrap().unwrap().to_f32()
    }

    /// Returns the present values of a tensor of the checkpoint.
    pub fn parameter(&self, name: &str) -> Vec<f32> {
        self.state.parameter(name).unwrap().to_f32()
    }

    /// Takes `steps` optimizer steps on one batch, at the constant learning rate `rate`.
    pub fn train(&mut self, batch: &Batch, steps: usize, rate: f32) {
        let mut optimizer = qat::Optimizer::new(&self.module).unwrap();
        optimizer.set_learning_rate(rate);
        for _ in 0..steps {
            self.module.lazy_reset_grad();
            self.module.train_step(batch).unwrap();
            optimizer.step().unwrap();
        }
    }

    /// Exports the present state, and reads the model back.
    pub fn export(&self) -> Model {
        let path = self.folder.path().join("exported.onnx");
        self.module
            .export_model_for_inferencing(&path, &Default::default())
            .unwrap();
        qat_onnx::read(&path).unwrap()
    }

    /// Returns the model's first output, as the eval graph computes it.
    pub fn output(&mut self, batch: &Batch) -> Vec<f32> {
        self.module
            .eval_step(batch)
            .unwrap()
            .outputs
            .iter()
            .next()
            .unwrap()
            .1
            .to_f32()
    }
}

/// A temporary folder in which the binaries run.
pub struct Scratch(TempDir);

impl Scratch {
    /// Creates a folder with the corpus's `ort_defaults` as `model.onnx` and `batch.npz`. That
    /// classifier has 32 features and 10 classes, and the batch has 8 samples.
    pub fn new() -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        for name in ["model.onnx", "batch.npz"] {
            fs::copy(
                repository("tests/corpus/ort_defaults").join(name),
                scratch.path(name),
            )
            .unwrap();
        }
        scratch
    }

    /// Creates a folder like [`Self::new`], with the model's artifacts in `a`.
    pub fn generated() -> Self {
        let scratch = Self::new();
        scratch.succeeds("qat-gen model.onnx --out a");
        scratch
    }

    /// Returns the path of a file in the folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Reads a file in the folder.
    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// Writes a file in the folder.
    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    /// Prepares a `qat` or `qat-gen` command line to run in the folder. It is split at every space,
    /// and no shell reads it.
    pub fn command(&self, line: &str) -> Command {
        let (program, arguments) = line.split_once(' ').unwrap();
        let mut command = Command::new(if program == "qat" {
            env!("CARGO_BIN_EXE_qat")
        } else {
            env!("CARGO_BIN_EXE_qat-gen")
        });
        command.args(arguments.split(' ')).current_dir(&self.0);
        command
    }

    /// Runs a command line, whether or not it succeeds.
    pub fn call(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    /// Runs a command line under `ulimit` with the arguments `limit`. A write past the limit on
    /// file sizes fails, as on a full disk.
    #[cfg(unix)]
    pub fn call_limited(&self, limit: &str, line: &str) -> Output {
        let inner = self.command(line);
        let script = format!("trap '' XFSZ; ulimit {limit}; exec \"$0\" \"$@\"");
        Command::new("sh")
            .args(["-c", &script])
            .arg(inner.get_program())
            .args(inner.get_args())
            .current_dir(&self.0)
            .output()
            .unwrap()
    }

    /// Asserts that a command line succeeds, and returns its stdout.
    #[track_caller]
    pub fn succeeds(&self, line: &str) -> String {
        let output = self.call(line);
        assert!(
            output.status.success(),
            "{line}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    /// Asserts that a command line succeeds, and parses its stdout as JSON.
    #[track_caller]
    pub fn json(&self, line: &str) -> serde_json::Value {
        serde_json::from_str(&self.succeeds(line)).unwrap()
    }

    /// Asserts that a command line exits with 1, prints all of `parts`, and changes no file.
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

/// Returns the name and content of each file below a folder, sorted by name.
pub fn files(folder: &Path) -> Vec<(String, Vec<u8>)> {
    let mut found = Vec::new();
    for path in fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        if path.is_dir() {
            found.extend(files(&path));
        } else {
            found.push((
                path.file_name().unwrap().to_string_lossy().into(),
                fs::read(&path).unwrap(),
            ));
        }
    }
    found.sort();
    found
}
