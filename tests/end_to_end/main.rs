//! End-to-end tests, which use the product as users do: through the binaries and the public API.

mod api;
mod bad_input;
mod bad_models;
mod batch_of_one;
mod budgets;
mod commands;
mod corpus;
mod decoders;
mod devices;
mod embedded;
mod engines;
mod float_models;
#[cfg(feature = "wgpu")]
mod gpu;
mod gradients;
mod jobs;
mod losses;
mod lost_work;
mod methods;
mod mishaps;
mod misread_data;
mod model_folders;
mod model_kinds;
mod operator_page;
mod packed_weights;
mod placement;
mod quantize;
mod quantizer_forms;
mod quantizer_traps;
mod recovery;
mod scores;
mod shapes;
mod stored;
mod support;
mod survival;
mod terminal;
