//! Reads FlatBuffers tables with every offset checked. The `flatbuffers` crate does that only
//! through generated unsafe code.

use std::cell::Cell;

use anyhow::{Context, Result};

const DAMAGED: &str = "it is cut short or damaged; restore it, or save it again";

/// The bytes of a FlatBuffer that may be damaged.
pub struct FlatBuffer<'a> {
    bytes: &'a [u8],
    /// How many bytes may still be read. Offsets can point at the same bytes without end.
    budget: Cell<usize>,
}

/// One table of a [`FlatBuffer`].
#[derive(Clone, Copy)]
pub struct FlatTable<'a> {
    buffer: &'a FlatBuffer<'a>,
    start: usize,
}

/// Returns where a slot's entry lies in a vtable, which starts with two lengths of 16 bits.
pub fn vtable_offset(slot: u16) -> u16 {
    4 + 2 * slot
}

impl<'a> FlatBuffer<'a> {
    /// Wraps bytes, of which about four times their number may then be read.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self {
            bytes,
            budget: bytes.len().saturating_mul(4).saturating_add(1 << 12).into(),
        }
    }

    /// Returns the table that all others hang from.
    pub fn root(&'a self) -> Result<FlatTable<'a>> {
        self.table_behind(0)
    }

    fn slice(&self, start: usize, length: usize) -> Result<&'a [u8]> {
        self.budget
            .set(self.budget.get().checked_sub(length).context(DAMAGED)?);
        self.bytes
            .get(start..)
            .and_then(|rest| rest.get(..length))
            .context(DAMAGED)
    }

    fn array<const N: usize>(&self, start: usize) -> Result<[u8; N]> {
        self.slice(start, N)?.try_into().context(DAMAGED)
    }

    /// Returns the position that the offset at `at` points to.
    fn follow(&self, at: usize) -> Result<usize> {
        at.checked_add(u32::from_le_bytes(self.array(at)?) as usize)
            .context(DAMAGED)
    }

    /// Returns the table that the offset at `at` points to.
    fn table_behind(&'a self, at: usize) -> Result<FlatTable<'a>> {
        Ok(FlatTable {
            buffer: self,
            start: self.follow(at)?,
        })
    }
}

impl<'a> FlatTable<'a> {
    /// Returns where a field is, unless it is absent.
    fn field(&self, slot: u16) -> Result<Option<usize>> {
        let distance = i32::from_le_bytes(self.buffer.array(self.start)?);
        let vtable = self
            .start
            .checked_add_signed(-(distance as isize))
            .context(DAMAGED)?;
        let entry = |at: u16| {
            self.buffer
                .array(vtable + usize::from(at))
                .map(u16::from_le_bytes)
        };
        let vtable_length = entry(0)?;
        if vtable_offset(slot) >= vtable_length {
            return Ok(None);
        }
        let offset = entry(vtable_offset(slot))?;
        Ok((offset > 0).then_some(self.start + usize::from(offset)))
    }

    /// Returns the little-endian bytes of a number, or `default` if it is absent.
    pub fn scalar<const N: usize>(&self, slot: u16, default: [u8; N]) -> Result<[u8; N]> {
        match self.field(slot)? {
            Some(at) => self.buffer.array(at),
            None => Ok(default),
        }
    }

    /// Returns the table in a slot, unless it is absent.
    pub fn table(&self, slot: u16) -> Result<Option<Self>> {
        self.field(slot)?
            .map(|at| self.buffer.table_behind(at))
            .transpose()
    }

    /// Returns where a vector's first element is, and how many there are.
    fn span(&self, slot: u16) -> Result<(usize, usize)> {
        let Some(at) = self.field(slot)? else {
            return Ok((0, 0));
        };
        let start = self.buffer.follow(at)?;
        let count = u32::from_le_bytes(self.buffer.array(start)?);
        Ok((start + 4, count as usize))
    }

    /// Returns the bytes of a vector whose elements take `width` bytes each.
    pub fn vector(&self, slot: u16, width: usize) -> Result<&'a [u8]> {
        let (start, count) = self.span(slot)?;
        self.buffer.slice(start, count.saturating_mul(width))
    }

    /// Returns the string in a slot, which is empty if it is absent.
    pub fn text(&self, slot: u16) -> Result<String> {
        Ok(str::from_utf8(self.vector(slot, 1)?)
            .context(DAMAGED)?
            .into())
    }

    /// Returns the list of tables in a slot, which is empty if it is absent.
    pub fn tables(&self, slot: u16) -> Result<Vec<Self>> {
        let (start, count) = self.span(slot)?;
        (0..count)
            .map(|index| self.buffer.table_behind(start + 4 * index))
            .collect()
    }
}
