//! The part of a model that is worked on: some inputs may be fixed, and a tail may be left out.

use anyhow::{Context, Result, bail, ensure};
use qat_graph::{DType, Fact, Facts, Graph, Tensor, ValueInfo};

/// The switch of a merged decoder. Without a cache it reads the whole text at once, as training
/// does.
pub const CACHE_SWITCH: &str = "use_cache_branch";
/// How many of a model's inputs a message lists.
const MAX_LISTED_INPUTS: usize = 12;

/// The part of a model that is worked on. By default that is all of it, but for a tail of
/// unsupported nodes that only selects among its results.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scope {
    /// The inputs that become constants: their names, and their values as the user wrote them.
    pub fixed_inputs: Vec<(String, String)>,
    /// The values that must be computed. Without any, those are the outputs, or what a tail reads.
    pub ends: Vec<String>,
    /// Whether every output is needed, so that no tail may be left out.
    pub is_whole: bool,
}

impl Scope {
    /// Returns the inputs of this graph that become constants, and their values. A merged decoder's
    /// switch is among them even if the user has not fixed it.
    pub fn constants(&self, graph: &Graph) -> Result<Vec<(String, Tensor)>> {
        let mut constants = Vec::new();
        for (name, text) in &self.fixed_inputs {
            constants.push((name.clone(), fixed_value(graph, name, text)?));
        }
        let has_switch = graph.inputs.iter().any(|info| info.name == CACHE_SWITCH);
        if has_switch
            && self
                .fixed_inputs
                .iter()
                .all(|(name, _)| name != CACHE_SWITCH)
        {
            constants.push((
                CACHE_SWITCH.into(),
                fixed_value(graph, CACHE_SWITCH, "false")?,
            ));
        }
        Ok(constants)
    }

    /// Turns the fixed inputs into initializers. Returns a notice if the user had not asked for one
    /// of them.
    pub(super) fn fix_inputs(&self, graph: &mut Graph) -> Result<Option<String>> {
        let constants = self.constants(graph)?;
        let is_unasked = constants.len() > self.fixed_inputs.len();
        for (name, tensor) in constants {
            graph.inputs.retain(|info| info.name != name);
            graph.set_constant(&name, tensor);
        }
        Ok(is_unasked
            .then(|| format!("'{CACHE_SWITCH}' is false; `fix_input` gives it another value")))
    }
}

/// Returns the type and shape of one of a scope's ends, which the user may have misspelled.
pub fn fact_of_end<'a>(graph: &Graph, facts: &'a Facts, name: &str) -> Result<&'a Fact> {
    facts.get(name).with_context(|| {
        let outputs = graph.output_names();
        format!("`loss_on` '{name}' names no value of the model; its outputs are {outputs:?}")
    })
}

/// Reads the value that the user has given to an input.
fn fixed_value(graph: &Graph, name: &str, text: &str) -> Result<Tensor> {
    let Some(input) = graph.inputs.iter().find(|info| info.name == name) else {
        let names = graph
            .inputs
            .iter()
            .map(|info| &info.name)
            .filter(|name| graph.constant(name).is_none());
        let listed: Vec<_> = names.take(MAX_LISTED_INPUTS).collect();
        bail!("`fix_input` '{name}' names no input; the model has {listed:?}");
    };
    parse_tensor(text, input).with_context(|| format!("`fix_input={name}={text}`"))
}

/// Reads one number for all elements, or one for each with commas between. A size that varies is 1.
fn parse_tensor(text: &str, input: &ValueInfo) -> Result<Tensor> {
    let dtype = input
        .dtype
        .filter(|dtype| dtype.bits() > 0)
        .context("that input is no tensor of numbers")?;
    let mut numbers = Vec::new();
    for word in text.split(',').map(str::trim) {
        numbers
            .push(parse_element(word, dtype).with_context(|| format!("'{word}' is no {dtype}"))?);
    }
    let shape: Vec<usize> = input
        .shape
        .iter()
        .flatten()
        .map(|extent| extent.size().unwrap_or(1))
        .collect();
    let count = Tensor::try_zeros(dtype, &shape)?.len();
    ensure!(
        numbers.len() == 1 || numbers.len() == count,
        "the input has shape {}, so give 1 or {count} numbers",
        input.show_shape()
    );
    Ok(Tensor::from_reals(
        dtype,
        &shape,
        numbers.into_iter().cycle().take(count),
    ))
}

/// Reads a number, `true` or `false`, if this type can hold it.
fn parse_element(word: &str, dtype: DType) -> Option<f64> {
    let number = match word.to_ascii_lowercase().as_str() {
        "false" => 0.0,
        "true" => 1.0,
        _ => word.parse::<f64>().ok()?,
    };
    let range = if dtype == DType::Bool {
        Some((0, 1))
    } else {
        dtype.integer_range()
    };
    let fits = range.is_none_or(|(low, high)| {
        number.fract() == 0.0 && (low as f64..=high as f64).contains(&number)
    });
    fits.then_some(number)
}
