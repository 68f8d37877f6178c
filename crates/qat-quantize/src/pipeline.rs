//! The stages of quantizing, in their order.

use anyhow::{Result, ensure};
use qat_base::{ErrorKind, Monitor};
use qat_calibration::probe::Runner;
use qat_calibration::widths::LayerWidths;
use qat_data::Dataset;
use qat_graph::{Encoding, Model, Node, Tensor};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::integer_forms::is_integer_form;
use qat_runtime::Device;

use crate::adapt::{Adapted, EngineAdapter};
use crate::calibrate::calibrate;
use crate::choose::{Chooser, weight_options};
use crate::data::CalibrationData;
use crate::draft::Draft;
use crate::equalize::Equalizer;
use crate::judge::{Effects, Judge};
use crate::language;
use crate::meter::Meter;
use crate::options::QuantizeOptions;
use crate::placement::place;
use crate::prepare::{PreparedModel, prepare};
use crate::refine::refine;
use crate::rules::Rules;
use crate::tied;
use crate::weights::Weights;
use crate::write::write;

/// The most bytes of tensors that stay inside the model's file, which cannot pass 2 GiB.
const MAX_INLINE_BYTES: usize = 3 << 29;
/// A tensor of up to so many bytes stays inside the file even if the model is larger than that.
const MAX_SMALL_TENSOR_BYTES: usize = 1024;

/// A QDQ model, with an account of how it was made.
pub struct Quantized {
    /// The QDQ model with as much of its analysis as quantizing has needed.
    pub model: AnalyzedModel,
    /// How many layers the model has.
    pub layers: usize,
    /// How many of them have a quantized weight or input.
    pub quantized_layers: usize,
    /// How many activations are quantized.
    pub activations: usize,
    /// How many samples calibrated the activations.
    pub samples: usize,
    /// Why the target has no integer kernels for these types, if it has none.
    pub missing_kernels: Option<String>,
    /// The types that each layer could have, if they were measured.
    pub widths: Vec<LayerWidths>,
}

/// Whether the model has quantizers, or operators on quantized values.
pub fn is_quantized(model: &Model) -> bool {
    first_quantized_node(model).is_some()
}

fn first_quantized_node(model: &Model) -> Option<&Node> {
    // The first part matches both QuantizeLinear and DequantizeLinear.
    const NAME_PARTS: [&str; 4] = ["uantizeLinear", "QLinear", "Integer", "MatMulNBits"];
    let has_such_name = |node: &Node| NAME_PARTS.iter().any(|part| node.op_type.contains(part));
    let in_graphs = model
        .graph
        .with_nested()
        .into_iter()
        .flat_map(|graph| &graph.nodes);
    let in_functions = model.functions.iter().flat_map(|function| &function.nodes);
    in_graphs
        .chain(in_functions)
        .find(|node| has_such_name(node) || is_integer_form(node))
}

/// Turns a float model into a QDQ model for `options.target`, calibrating on `data`. The
/// monitor hears of each decision that the user should know of.
///
/// It works in the scope that the options name, whatever scope `float` was made with. The result
/// depends only on the arguments, so calls may run side by side.
pub fn quantize(
    float: &AnalyzedModel,
    data: &Dataset,
    device: &Device,
    options: &QuantizeOptions,
    meter: &Meter,
    monitor: &dyn Monitor,
) -> Result<Quantized> {
    if let Some(node) = first_quantized_node(float.source()) {
        return Err(ErrorKind::InvalidModel.error(format!(
            "it is quantized already, with {}; name the float model, or train this one",
            node.describe()
        )));
    }
    let rules = Rules::new(options, meter.input)?;
    let float = float.with_scope(&options.scope());
    if let Some(packed) = language::quantize(&float, data, device, &rules, meter, monitor)? {
        return Ok(packed);
    }
    let missing_kernels = rules.missing_kernels();
    tell_of_missing_kernels(missing_kernels.as_deref(), monitor);

    let prepared = prepare(&float, &rules, monitor)?;
    let float = prepared.float_graph()?;
    let results = float.working.results()?;
    let float_parts = float.working.float_parts();
    let tell = |notices: &[String]| notices.iter().for_each(|notice| monitor.notice(notice));
    tell(&float.working.normalized.notices);
    tell(&float_parts.notices);
    let placement = place(&float, &rules, &float_parts.nodes)?;
    ensure!(
        !placement.is_empty(),
        ErrorKind::InvalidModel.error(
            "nothing would be quantized: no Conv, ConvTranspose, Gemm or MatMul \
             is left to quantize"
        )
    );

    let is_decoder = || {
        let analysis = float.working.graph_analysis();
        results
            .iter()
            .any(|(name, _)| analysis.predicts_next_token(name))
    };
    let is_quantized_throughout = !placement.tables.is_empty() && !placement.activations.is_empty();
    if is_quantized_throughout && !meter.input.is_encoder_decoder && is_decoder() {
        monitor.notice(
            "a language model usually errs far less with its weights in blocks and its \
             activations in float, as `block_size=32` gives",
        );
    }

    let runner = Runner {
        graph: float.working.graph,
        facts: float.working.facts,
        data,
        device,
        monitor,
    };
    tell(&placement.notices);
    let samples = CalibrationData::new(runner, &placement, options.calibration_samples)?;
    let reached = if placement.activations.is_empty() {
        None
    } else {
        prepared.without_idle_regions(Runner {
            data: &samples.all,
            ..runner
        })?
    };
    let (prepared, float, placement) = match &reached {
        Some(reached) => {
            let float = reached.float_graph()?;
            let placement = place(&float, &rules, &float_parts.nodes)?;
            (reached, float, placement)
        }
        None => (&prepared, float, placement),
    };
    let held_back = Runner {
        data: &samples.held_back,
        ..runner
    };
    let judge = Judge::new(held_back, &results)?;

    let fitting = samples.fitting.as_ref().zip(judge.as_ref());
    let equalizer = Equalizer {
        float: &float,
        placement: &placement,
        rules: &rules,
    };
    let equalized = equalizer.run(prepared, fitting)?;
    let (prepared, float, mut placement) = match &equalized {
        Some(equalized) => {
            let float = equalized.float_graph()?;
            let mut placement = place(&float, &rules, &float_parts.nodes)?;
            equalizer.carry_tables_over(&float, &mut placement);
            tied::share_scales(&float, &mut placement);
            (equalized, float, placement)
        }
        None => (prepared, float, placement),
    };

    let runner = Runner {
        graph: float.working.graph,
        facts: float.working.facts,
        data: &samples.all,
        ..runner
    };
    let ranges = calibrate(&float, &mut placement, &rules, runner)?;
    tell(&ranges.notices);
    tell(&placement.notices);
    let weights = Weights::new(&float, &rules);
    let mut draft = Draft {
        float: &float,
        rules: &rules,
        weights: &weights,
        placement,
        ranges,
        opset: prepared.analyzed.source().opset().unwrap_or(0),
    };

    let weighs_widths = options.has_budget() || meter.lists_widths;
    let weight_options = if weighs_widths {
        weight_options(&draft)?
    } else {
        draft.weight_reads()?
    };
    let effects = match &judge {
        Some(judge) if weighs_widths || samples.fitting.is_some() => {
            refine(&mut draft, &weight_options, samples.fitting.as_ref(), judge)?
        }
        _ => Effects::default(),
    };
    tied::share_levels(&draft)?;

    let adapter = EngineAdapter {
        options,
        data,
        device,
        monitor,
    };
    let chooser = Chooser {
        options: &weight_options,
        judge: judge.as_ref(),
        meter,
        write: &|draft| Ok(finish(prepared, draft, &adapter)?.model),
        monitor,
    };
    let widths = chooser.choose(&mut draft, effects)?;

    let adapted = finish(prepared, &draft, &adapter)?;
    tell(&adapted.notices);
    Ok(Quantized {
        model: adapted.model,
        layers: draft.placement.layers.len(),
        quantized_layers: draft.placement.quantized_layers(),
        activations: draft.placement.activations.len(),
        samples: samples.count,
        missing_kernels,
        widths: if meter.lists_widths {
            widths
        } else {
            Vec::new()
        },
    })
}

/// Passes on the reason why the target has no integer kernels, if there is one.
pub fn tell_of_missing_kernels(reason: Option<&str>, monitor: &dyn Monitor) {
    if let Some(reason) = reason {
        monitor.notice(&format!(
            "{reason}, so it computes such layers in float on the rounded values"
        ));
    }
}

/// Writes a draft into its model, and mends what the engine would mishandle.
fn finish(prepared: &PreparedModel, draft: &Draft, adapter: &EngineAdapter) -> Result<Adapted> {
    let source = prepared.analyzed.source();
    let subgraphs = &prepared.inlined.subgraphs;
    let graph = adapter
        .device
        .install(|| write(&source.graph, subgraphs, draft))?;
    let written = prepared.analyzed.with_source(Model {
        graph,
        ..source.clone()
    });
    let mut adapted = adapter.adapt(&written, None)?;
    let mut model = adapted.model.source().clone();
    choose_encoding(&mut model)?;
    adapted.model = adapted.model.with_source(model);
    Ok(adapted)
}

/// Keeps the model in one file if that can hold it, wherever the float model kept its tensors. The
/// result no longer depends on the float model's files.
pub fn choose_encoding(model: &mut Model) -> Result<()> {
    let constants = &mut model.graph.initializers;
    let total_bytes: usize = constants
        .values()
        .map(|stored| stored.tensor.bytes().len())
        .sum();
    for stored in constants.values_mut() {
        let tensor = &stored.tensor;
        if stored.encoding == Encoding::External && tensor.dtype().is_float() {
            stored.tensor = Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.bytes())?;
        }
        if total_bytes > MAX_INLINE_BYTES && stored.tensor.bytes().len() > MAX_SMALL_TENSOR_BYTES {
            stored.encoding = Encoding::External;
        } else if stored.encoding == Encoding::External {
            stored.encoding = Encoding::Raw;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use anyhow::bail;
    use qat_base::{Silent, Stage};
    use qat_graph::{DType, Extent, Graph, ValueInfo};

    use super::*;
    use crate::meter::Input;
    use crate::options::Granularity;

    /// Notes each stage that reports, and cancels the job at the report with this number.
    struct Canceller {
        cancel_at: usize,
        stages: RefCell<Vec<Stage>>,
    }

    impl Monitor for Canceller {
        fn progress(&self, stage: Stage, done: usize, total: usize) -> Result<()> {
            assert!(done <= total, "{stage}: {done} of {total}");
            let mut stages = self.stages.borrow_mut();
            stages.push(stage);
            ensure!(
                stages.len() != self.cancel_at,
                ErrorKind::Cancelled.error("cancelled")
            );
            Ok(())
        }
    }

    fn varied(shape: &[usize]) -> Tensor {
        let count: usize = shape.iter().product();
        Tensor::from_f32(
            shape,
            (0..count).map(|index| (index as f32 * 1.7).sin()).collect(),
        )
    }

    fn one_layer() -> AnalyzedModel {
        let rows_of = |width| [Extent::Named("batch".into()), Extent::Fixed(width)];
        let mut graph = Graph {
            inputs: vec![ValueInfo::new("x", DType::Float32, rows_of(16))],
            outputs: vec![ValueInfo::new("y", DType::Float32, rows_of(2))],
            nodes: vec![Node {
                name: "layer".into(),
                ..Node::new("MatMul", &["x", "w"], &["y"])
            }],
            ..Graph::default()
        };
        graph.set_constant("w", varied(&[16, 2]));
        Model {
            ir_version: 10,
            opsets: vec![(String::new(), 21)],
            graph,
            ..Model::default()
        }
        .into()
    }

    fn run(samples: Tensor, options: &QuantizeOptions, monitor: &dyn Monitor) -> Result<Quantized> {
        let data = Dataset::from_arrays(vec![("x".into(), samples)]);
        quantize(
            &one_layer(),
            &data,
            &Device::cpu(Some(1))?,
            options,
            &Meter {
                input: Input::default(),
                bytes: &|_| bail!("there is no budget"),
                points_lost: &|_| bail!("there is no budget"),
                lists_widths: false,
            },
            monitor,
        )
    }

    fn kind_of_failure(outcome: Result<Quantized>) -> Option<ErrorKind> {
        ErrorKind::of(&outcome.err().expect("quantizing should fail"))
    }

    #[test]
    fn every_report_of_progress_can_cancel() {
        // Blocks leave the activations float, so the engine's own rounding is tried instead.
        let in_blocks = QuantizeOptions {
            granularity: Granularity::PerBlock(16),
            ..QuantizeOptions::default()
        };
        let cases = [
            (
                QuantizeOptions::default(),
                vec![
                    Stage::CheckingData,
                    Stage::CheckingOutputs,
                    Stage::Calibrating,
                    Stage::CheckingOutputs,
                ],
            ),
            (in_blocks, vec![Stage::CheckingData, Stage::CheckingOutputs]),
        ];
        for (options, expected_stages) in cases {
            let never = Canceller {
                cancel_at: 0,
                stages: RefCell::default(),
            };
            run(varied(&[3, 16]), &options, &never).unwrap();
            let mut stages = never.stages.take();
            for cancel_at in 1..=stages.len() {
                let monitor = Canceller {
                    cancel_at,
                    stages: RefCell::default(),
                };
                assert_eq!(
                    kind_of_failure(run(varied(&[3, 16]), &options, &monitor)),
                    Some(ErrorKind::Cancelled)
                );
                assert_eq!(monitor.stages.take().len(), cancel_at);
            }
            stages.dedup();
            assert_eq!(stages, expected_stages);
        }
    }

    #[test]
    fn bad_options_and_bad_data_have_their_kinds() {
        let misspelt = QuantizeOptions {
            exclude: vec!["lyaer".into()],
            ..QuantizeOptions::default()
        };
        let no_samples = QuantizeOptions {
            calibration_samples: 0,
            ..QuantizeOptions::default()
        };
        for options in [misspelt, no_samples] {
            assert_eq!(
                kind_of_failure(run(varied(&[3, 16]), &options, &Silent)),
                Some(ErrorKind::InvalidOption)
            );
        }
        let infinite = Tensor::from_f32(&[1, 16], vec![f32::INFINITY; 16]);
        assert_eq!(
            kind_of_failure(run(infinite, &QuantizeOptions::default(), &Silent)),
            Some(ErrorKind::InvalidData)
        );
    }

    #[test]
    fn a_model_that_needs_no_preparing_keeps_its_analysis() {
        let float = one_layer();
        let options = QuantizeOptions::default();
        let prepared = prepare(
            &float,
            &Rules::new(&options, Input::default()).unwrap(),
            &Silent,
        )
        .unwrap();
        assert!(std::ptr::eq(
            float.normalized().unwrap(),
            prepared.analyzed.normalized().unwrap()
        ));
    }
}
