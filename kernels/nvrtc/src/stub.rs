//! A shared library without code, which gives names to functions of this process.
//!
//! The loader takes a library that it has loaded for any later request for its name, and searches
//! no path then.

use std::io::Write;

use anyhow::Result;
use object::write::elf::{FileHeader, ProgramHeader, Sym, Writer};
use object::{Endianness, elf};

/// The number of entries in the dynamic section.
const DYNAMIC_ENTRIES: usize = 7;
/// The size of one of them, and of a symbol.
const ENTRY_BYTES: u64 = 16;
const SYMBOL_BYTES: u64 = 24;
/// A multiple of any page size.
const PAGE_BYTES: u64 = 1 << 16;

/// Loads a library of this name for the rest of the process, which exports these functions.
pub fn load(name: &str, functions: &[(&str, *const ())]) -> Result<()> {
    // Unlike a temporary folder, memory cannot be mounted so that nothing in it loads.
    let mut file = std::fs::File::from(rustix::fs::memfd_create(
        name,
        rustix::fs::MemfdFlags::CLOEXEC,
    )?);
    file.write_all(&image(name, functions)?)?;
    let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file));
    // SAFETY: the library has no code that could run as it loads.
    let library = unsafe { libloading::Library::new(path) }?;
    // The loader also knows the library by its path, so no other file may get that number.
    std::mem::forget((file, library));
    Ok(())
}

/// Writes the library. Each symbol is absolute, with the address of its function as its value.
fn image(name: &str, functions: &[(&str, *const ())]) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut writer = Writer::new(Endianness::default(), true, &mut bytes);
    let own_name = writer.add_dynamic_string(name.as_bytes());
    writer.reserve_file_header();
    writer.reserve_program_headers(3);
    writer.reserve_hash_section_index();
    writer.reserve_dynsym_section_index();
    writer.reserve_dynstr_section_index();
    writer.reserve_dynamic_section_index();
    writer.reserve_shstrtab_section_index();
    let mut names = Vec::new();
    for (name, _) in functions {
        names.push(writer.add_dynamic_string(name.as_bytes()));
        writer.reserve_dynamic_symbol_index();
    }
    let symbol_count = writer.dynamic_symbol_count();
    let hash = writer.reserve_hash(1, symbol_count);
    let symbols = writer.reserve_dynsym();
    let strings = writer.reserve_dynstr()?;
    let dynamic = writer.reserve_dynamic(DYNAMIC_ENTRIES);
    let length = writer.reserved_len();
    writer.reserve_shstrtab()?;
    writer.reserve_section_headers();

    writer.write_file_header(&FileHeader {
        os_abi: elf::ELFOSABI_NONE,
        abi_version: 0,
        e_type: elf::ET_DYN,
        // CUDA runs on no others.
        e_machine: if cfg!(target_arch = "aarch64") {
            elf::EM_AARCH64
        } else {
            elf::EM_X86_64
        },
        e_entry: 0,
        e_flags: Default::default(),
    })?;
    writer.write_align_program_headers();
    let segments = [
        (elf::PT_LOAD, 0, length, PAGE_BYTES),
        (
            elf::PT_DYNAMIC,
            dynamic,
            DYNAMIC_ENTRIES as u64 * ENTRY_BYTES,
            8,
        ),
        // Without this one, the loader would make the stack executable.
        (elf::PT_GNU_STACK, 0, 0, 8),
    ];
    for (p_type, start, size, p_align) in segments {
        writer.write_program_header(&ProgramHeader {
            p_type,
            p_flags: elf::PF_R | elf::PF_W,
            p_offset: start,
            p_vaddr: start,
            p_paddr: start,
            p_filesz: size,
            p_memsz: size,
            p_align,
        });
    }

    // With one bucket, any hash will do.
    writer.write_hash(1, symbol_count, |index| (index > 0).then_some(0));
    writer.write_null_dynamic_symbol();
    for (name, (_, address)) in names.into_iter().zip(functions) {
        writer.write_dynamic_symbol(&Sym {
            section: None,
            st_name: writer.dynamic_string_offset(Some(name)),
            st_info: elf::SymbolInfo::new(elf::STB_GLOBAL, elf::STT_FUNC),
            st_other: Default::default(),
            st_shndx: elf::SHN_ABS,
            st_value: address.expose_provenance() as u64,
            st_size: 0,
        });
    }
    writer.write_dynstr();
    writer.write_align_dynamic();
    writer.write_dynamic_string(elf::DT_SONAME, own_name)?;
    let entries = [
        (elf::DT_HASH, hash),
        (elf::DT_SYMTAB, symbols),
        (elf::DT_SYMENT, SYMBOL_BYTES),
        (elf::DT_STRTAB, strings),
        (elf::DT_STRSZ, writer.dynstr_len().into()),
        (elf::DT_NULL, 0),
    ];
    for (tag, value) in entries {
        writer.write_dynamic(tag, value)?;
    }

    writer.write_shstrtab();
    writer.write_null_section_header();
    writer.write_hash_section_header(hash);
    writer.write_dynsym_section_header(symbols, 1);
    writer.write_dynstr_section_header(strings);
    writer.write_dynamic_section_header(dynamic);
    writer.write_shstrtab_section_header();
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    extern "C" fn twice(number: i32) -> i32 {
        2 * number
    }

    extern "C" fn negated(number: i32) -> i32 {
        -number
    }

    #[test]
    fn its_name_alone_finds_the_functions() {
        let functions = [
            ("twice", twice as *const ()),
            ("negated", negated as *const ()),
        ];
        load("libqat-stub-test.so", &functions).unwrap();
        // SAFETY: the library has no code of its own, and the signature is that of both functions.
        let results = unsafe {
            let library = libloading::Library::new("libqat-stub-test.so").unwrap();
            assert!(library.get::<*const ()>("thrice").is_err());
            functions.map(|(name, _)| library.get::<extern "C" fn(i32) -> i32>(name).unwrap()(21))
        };
        assert_eq!(results, [42, -21]);
    }
}
