//! Shapes in which some sizes may be unknown.

/// The size of an axis, if it is known. A plan knows every size; the passes know ranks and some
/// sizes.
pub type Dim = Option<usize>;

/// Formats a shape for a message, as in `[?, 784]`.
pub fn show_dims(shape: &[Dim]) -> String {
    let show = |dim: &Dim| dim.map_or("?".into(), |size| size.to_string());
    let sizes: Vec<String> = shape.iter().map(show).collect();
    format!("[{}]", sizes.join(", "))
}
