//! The schema of a checkpoint: its tables, and the slot of each field in them.

/// The slot of the name, in every table that has one.
pub const NAME: u16 = 0;

/// The table at the root.
pub mod root {
    /// The version of the schema, as an int32.
    pub const VERSION: u16 = 0;
    /// The table of the parameters.
    pub const MODULE: u16 = 1;
    /// The list of the optimizer's groups.
    pub const GROUPS: u16 = 2;
    /// The property bag.
    pub const PROPERTIES: u16 = 3;
}

/// The parameters.
pub mod module {
    /// The list of tensors that train.
    pub const TRAINABLE: u16 = 0;
    /// The list of the other tensors.
    pub const FROZEN: u16 = 1;
    /// Whether the tensors have names but no values.
    pub const IS_NOMINAL: u16 = 2;
    /// Whether the values lie in `<path>.data`.
    pub const HAS_EXTERNAL_DATA: u16 = 3;
}

/// A named tensor.
pub mod tensor {
    /// A doc string.
    pub const DOC: u16 = 1;
    /// The sizes, as int64.
    pub const SHAPE: u16 = 2;
    /// ONNX's number for the element type, as an int32.
    pub const DTYPE: u16 = 3;
    /// The elements, unless they are external.
    pub const BYTES: u16 = 4;
    /// Where the elements start in `<path>.data`, as an int64, or -1.
    pub const OFFSET: u16 = 6;
}

/// A named group of parameters that the optimizer updates alike.
pub mod group {
    /// The number of completed steps, as an int64.
    pub const STEP: u16 = 1;
    /// The initial learning rate, as a float32.
    pub const LEARNING_RATE: u16 = 2;
    /// The list of the states of its parameters.
    pub const STATES: u16 = 3;
}

/// The optimizer's state for the parameter of its name.
pub mod state {
    /// The list of the tensors `momentum0` and `momentum1`.
    pub const MOMENTS: u16 = 1;
}

/// The properties, by their types.
pub mod bag {
    /// The list of int64 properties.
    pub const INTS: u16 = 0;
    /// The list of float32 properties.
    pub const FLOATS: u16 = 1;
    /// The list of text properties.
    pub const TEXTS: u16 = 2;
}

/// A named property.
pub mod property {
    /// The value, of the type that its list holds.
    pub const VALUE: u16 = 1;
}
