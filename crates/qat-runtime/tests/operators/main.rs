//! Each operator's gradient against finite differences, and its kernels against each other.
//! `harness` has the method.

mod attention;
mod einsum;
mod elementwise;
mod fused;
mod group_query;
mod harness;
mod indexing;
mod layout;
mod linear;
mod normalization;
mod packed;
mod quantize;
mod rare;
mod recurrent;
mod reduce;
mod resize;
mod sampling;
mod signal;
mod training;
mod window;
