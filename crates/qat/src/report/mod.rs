//! One HTML file that tells how a run went, and where the model loses most.

mod chart;
mod page;

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;

use anyhow::Context;
use indexmap::IndexMap;
use qat_graph::{DType, Tensor};
use qat_passes::quantizers::{Origin, Quantizer};
use qat_quantize::recovery::{LayerCost, QuantizerError, Subject, layers_of};
use qat_store::{Checkpoint, Folder, GraphFile, History};

use crate::error::public;
use crate::memory::with_fitting_batch;
use crate::training::PROBE_BATCH;
use crate::{Dataset, Device, Finetuned, Result};

/// The model runs on them once for each layer.
const SAMPLES: usize = 64;

/// Writes a report on an artifact folder, as one HTML file that needs no network and runs no script. It has the curves
/// of the run, each quantizer's error before and after it, and the layers whose rounding changes the output most.
/// It reads 64 samples of the data, and no labels.
///
/// ```
/// # let (folder, mnist) = (tempfile::tempdir()?, concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist"));
/// # qat::generate_artifacts(&format!("{mnist}/model.onnx"), &folder, &Default::default())?;
/// let digits = qat::Dataset::open(format!("{mnist}/t10k-images-idx3-ubyte.gz"))?;
/// let out = folder.path().join("report.html");
/// qat::report(&folder, &digits, &out, &qat::Device::auto()?)?;
/// assert!(std::fs::read_to_string(out)?.contains("Layers that cost most"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn report(artifacts: impl AsRef<Path>, data: &Dataset, out: impl AsRef<Path>, device: &Device) -> Result<()> {
    public(|| {
        let (folder, out) = (Folder::open(artifacts.as_ref())?, out.as_ref());
        Folder::ensure_not_own_file(folder.path(), out)?;
        data.arrays.files().iter().try_for_each(|input| qat_store::ensure_distinct(out, input))?;
        qat_store::Staging::default().create(out)?;
        write(&folder, data, out, device, None)
    })
}

/// All that the page shows.
struct Contents<'a> {
    title: String,
    outcome: Option<&'a Finetuned>,
    /// `None` before any training.
    history: Option<History>,
    samples: usize,
    rows: Vec<Row<'a>>,
    /// Each with the flag that would widen it.
    costs: Vec<(LayerCost, String)>,
}

struct Row<'a> {
    /// The first that reads it.
    layer: Option<&'a str>,
    quantizer: &'a Quantizer,
    before: QuantizerError,
    after: Option<QuantizerError>,
}

/// `finetune` adds its outcome, and the name of its model.
pub(crate) fn write(
    folder: &Folder,
    data: &Dataset,
    out: &Path,
    device: &Device,
    finetuned: Option<(&Finetuned, &str)>,
) -> anyhow::Result<()> {
    let (graph, description, source) = (folder.graph(GraphFile::Eval)?, folder.description(), folder.source()?);
    let initial = Checkpoint::load(&folder.initial_checkpoint())?;
    let trained =
        folder.trained_checkpoint().exists().then(|| Checkpoint::load(&folder.trained_checkpoint())).transpose()?;
    trained.iter().try_for_each(|trained| folder.check_owns(&trained.header).map(drop))?;

    let is_own_input = |name: &String| {
        source.graph.inputs.iter().any(|info| info.name == *name) && description.data_inputs.contains(name)
    };
    let inputs: Vec<_> = graph.inputs.iter().filter(|info| is_own_input(&info.name)).cloned().collect();
    let few = data.sample(&inputs, SAMPLES)?;
    let subject = |tensors, batch_size| Subject {
        graph: &graph,
        description,
        tensors,
        data: &few.arrays,
        batch_size,
        device: &device.runtime,
        monitor: &qat_base::Silent,
    };
    let latest: &IndexMap<String, Tensor> = &trained.as_ref().unwrap_or(&initial).tensors;
    let layers = layers_of(&source, &description.scope)?;
    let errors = |tensors| with_fitting_batch(PROBE_BATCH, |size| subject(tensors, size).quantizer_errors());
    let before = errors(&initial.tensors)?;
    let after = trained.as_ref().map(|_| errors(latest)).transpose()?;
    let costs = with_fitting_batch(PROBE_BATCH, |size| subject(latest, size).layer_costs(&layers))?;

    let reader_of: HashMap<&String, &str> =
        layers.iter().rev().flat_map(|(layer, names)| names.iter().map(move |name| (name, layer.as_str()))).collect();
    let (mut rows, mut after) = (Vec::new(), after.into_iter().flatten().map(|(_, error)| error));
    for (quantizer, before) in before {
        rows.push(Row { layer: reader_of.get(&quantizer.output).copied(), quantizer, before, after: after.next() });
    }
    rows.sort_by_key(|row| {
        (
            row.layer.and_then(|layer| layers.get_index_of(layer)).unwrap_or(usize::MAX),
            row.quantizer.origin != Origin::Activation,
        )
    });
    let with_flag = |cost: LayerCost| {
        let own = description.quantizers.iter().filter(|quantizer| layers[&cost.layer].contains(&quantizer.output));
        let flag = widening_flag(&cost.layer, &own.collect::<Vec<_>>());
        (cost, flag)
    };
    let contents = Contents {
        title: finetuned.map_or_else(|| folder.path().display().to_string(), |(_, name)| name.into()),
        outcome: finetuned.map(|(outcome, _)| outcome),
        history: trained.as_ref().map(|trained| trained.header.history.clone()),
        samples: few.arrays.select(&inputs)?.count()?,
        rows,
        costs: costs.into_iter().map(with_flag).collect(),
    };
    qat_store::write_file(out, |file| file.write_all(page::render(&contents).as_bytes()).context("the report"))
}

/// Four bits become eight. Every target takes a float layer, so that is the step after eight.
fn widening_flag(layer: &str, quantizers: &[&Quantizer]) -> String {
    let quoted = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    let is_narrow = |of_weight: bool| {
        quantizers.iter().any(|q| {
            (q.origin != Origin::Activation) == of_weight
                && q.spec.dtype != DType::Int32
                && q.spec.max - q.spec.min < 32.0
        })
    };
    match (is_narrow(true), is_narrow(false)) {
        (_, true) => format!("--layer {}", quoted(&format!("{layer}=int8,uint8"))),
        (true, false) => format!("--layer {}", quoted(&format!("{layer}=int8"))),
        (false, false) => format!("--exclude {}", quoted(layer)),
    }
}
