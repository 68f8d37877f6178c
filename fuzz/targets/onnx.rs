//! Reads a model, writes it back, and takes it as far as a plan.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(model) = qat_onnx::from_bytes(bytes) else {
        return;
    };
    _ = qat_onnx::encode(&model, "data");
    let Ok(mut graph) = qat_passes::analysis::AnalyzedModel::from(model).inference_graph() else {
        return;
    };
    // A plan needs every size, so those that vary become 2.
    let mut shapes: Vec<Vec<usize>> = Vec::new();
    for input in &graph.inputs {
        let extents = input.shape.as_deref().unwrap_or_default();
        shapes.push(
            extents
                .iter()
                .map(|extent| extent.size().unwrap_or(2))
                .collect(),
        );
    }
    if graph.sort().is_ok() {
        _ = qat_plan::Plan::new(
            &graph,
            &shapes.iter().map(Vec::as_slice).collect::<Vec<_>>(),
        );
    }
});
