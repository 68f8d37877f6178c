//! Chooses the instruction set once, and compiles each kernel for all of them.

use std::sync::LazyLock;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InstructionSet {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

fn detect() -> InstructionSet {
    #[cfg(target_arch = "x86_64")]
    {
        let cap = std::env::var("QAT_CPU_ISA").unwrap_or_default();
        if cap != "portable" && is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            let wide = cap != "avx2" && is_x86_feature_detected!("avx512f");
            return if wide { InstructionSet::Avx512 } else { InstructionSet::Avx2 };
        }
    }
    InstructionSet::Portable
}

pub(crate) fn selected() -> InstructionSet {
    static SELECTED: LazyLock<InstructionSet> = LazyLock::new(detect);
    *SELECTED
}

/// The name of the instruction set in use: "avx512", "avx2", "neon" or "portable".
pub fn instruction_set() -> &'static str {
    match selected() {
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512 => "avx512",
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2 => "avx2",
        InstructionSet::Portable if cfg!(target_arch = "aarch64") => "neon",
        InstructionSet::Portable => "portable",
    }
}

/// Turns `fn name<V>(..)`, where `V` is a [`Vector`](super::Vector), into a plain function that runs the body as
/// compiled for the selected instruction set. A body that is a simple loop may ignore `V`: the compiler vectorizes it.
macro_rules! multiversion {
    ($(#[$meta:meta])* $visibility:vis fn $name:ident<$vector:ident>($($argument:ident: $type:ty),* $(,)?)
        $(-> $result:ty)? $body:block) => {
        $(#[$meta])*
        $visibility fn $name($($argument: $type),*) $(-> $result)? {
            #[inline(always)]
            #[allow(clippy::extra_unused_type_parameters)]
            fn generic<$vector: $crate::simd::Vector>($($argument: $type),*) $(-> $result)? $body

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx512f,avx2,fma")]
            fn avx512($($argument: $type),*) $(-> $result)? {
                generic::<$crate::simd::avx512::Avx512>($($argument),*)
            }

            #[cfg(target_arch = "x86_64")]
            #[target_feature(enable = "avx2,fma")]
            fn avx2($($argument: $type),*) $(-> $result)? {
                generic::<$crate::simd::avx2::Avx2>($($argument),*)
            }

            match $crate::simd::selected() {
                // SAFETY: `selected` returns only what the processor supports.
                #[cfg(target_arch = "x86_64")]
                $crate::simd::InstructionSet::Avx512 => unsafe { avx512($($argument),*) },
                // SAFETY: as above.
                #[cfg(target_arch = "x86_64")]
                $crate::simd::InstructionSet::Avx2 => unsafe { avx2($($argument),*) },
                $crate::simd::InstructionSet::Portable => generic::<$crate::simd::portable::Portable>($($argument),*),
            }
        }
    };
}
pub(crate) use multiversion;
