//! Reads FlatBuffers tables with every offset checked. The `flatbuffers` crate does that only through generated unsafe code.

use std::cell::Cell;

use anyhow::{Context, Result};

const DAMAGED: &str = "it is cut short or damaged; restore it, or save it again";

pub struct Buffer<'a> {
    bytes: &'a [u8],
    /// How much may still be read. Offsets can point at the same bytes without end.
    budget: Cell<usize>,
}

#[derive(Clone, Copy)]
pub struct Table<'a> {
    buffer: &'a Buffer<'a>,
    start: usize,
}

impl<'a> Buffer<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, budget: bytes.len().saturating_mul(4).saturating_add(1 << 12).into() }
    }

    pub fn root(&'a self) -> Result<Table<'a>> {
        Ok(Table { buffer: self, start: self.follow(0)? })
    }

    fn slice(&self, start: usize, length: usize) -> Result<&'a [u8]> {
        self.budget.set(self.budget.get().checked_sub(length).context(DAMAGED)?);
        self.bytes.get(start..).and_then(|rest| rest.get(..length)).context(DAMAGED)
    }

    fn word<const N: usize>(&self, start: usize) -> Result<[u8; N]> {
        self.slice(start, N)?.try_into().context(DAMAGED)
    }

    fn follow(&self, at: usize) -> Result<usize> {
        at.checked_add(u32::from_le_bytes(self.word(at)?) as usize).context(DAMAGED)
    }
}

impl<'a> Table<'a> {
    /// Where a field is, unless it is absent.
    fn field(&self, slot: usize) -> Result<Option<usize>> {
        let back = i32::from_le_bytes(self.buffer.word(self.start)?);
        let layout = self.start.checked_add_signed(-(back as isize)).context(DAMAGED)?;
        let entry = |at: usize| anyhow::Ok(usize::from(u16::from_le_bytes(self.buffer.word(layout + at)?)));
        let offset = if 4 + 2 * slot < entry(0)? { entry(4 + 2 * slot)? } else { 0 };
        Ok((offset > 0).then_some(self.start + offset))
    }

    /// Little-endian.
    pub fn scalar<const N: usize>(&self, slot: usize, absent: [u8; N]) -> Result<[u8; N]> {
        self.field(slot)?.map_or(Ok(absent), |at| self.buffer.word(at))
    }

    pub fn table(&self, slot: usize) -> Result<Option<Self>> {
        self.field(slot)?.map(|at| Ok(Self { start: self.buffer.follow(at)?, ..*self })).transpose()
    }

    /// Where the first element is, and how many there are.
    fn span(&self, slot: usize) -> Result<(usize, usize)> {
        let Some(vector) = self.table(slot)? else { return Ok((0, 0)) };
        let count = u32::from_le_bytes(self.buffer.word(vector.start)?);
        Ok((vector.start + 4, count as usize))
    }

    /// The bytes of a vector whose elements are so wide.
    pub fn vector(&self, slot: usize, width: usize) -> Result<&'a [u8]> {
        let (start, count) = self.span(slot)?;
        self.buffer.slice(start, count.saturating_mul(width))
    }

    pub fn text(&self, slot: usize) -> Result<String> {
        Ok(str::from_utf8(self.vector(slot, 1)?).context(DAMAGED)?.into())
    }

    pub fn tables(&self, slot: usize) -> Result<Vec<Self>> {
        let (start, count) = self.span(slot)?;
        (0..count).map(|at| Ok(Self { start: self.buffer.follow(start + 4 * at)?, ..*self })).collect()
    }
}
