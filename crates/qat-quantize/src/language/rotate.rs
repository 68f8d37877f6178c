//! Changes the bases in which a decoder computes, so that its matrices round better. The function
//! stays the same.
//!
//! A rotation spreads the few channels that are far larger than the rest over all of them (Ashkboos
//! et al., arXiv 2404.00456).

use std::sync::Arc;

use qat_base::Monitor;
use qat_graph::operators::group_query::GROUP_QUERY_ATTENTION;
use qat_graph::{DType, Node, Tensor};

use super::basis::{Basis, mean_row, rotation, whitening};
use super::decoder::Decoder;
use super::format::Format;
use super::matrix::{Along, Change, Matrix};
use super::stream::{Stream, trace};

impl<'a> Decoder<'a> {
    /// Whitens the vocabulary's matrices, and rotates the residual stream and the attention's
    /// values as far as the model allows.
    pub fn rotate(&mut self, monitor: &dyn Monitor) {
        let stream = self.stream();
        if let Err(obstacle) = &stream {
            monitor.notice(&format!(
                "the model is rounded without rotation, as its residual stream cannot be rotated \
                 through {}; that takes RMS normalization before each block, and none after",
                obstacle.describe()
            ));
        }
        for position in 0..self.matrices.len() {
            let matrix = &self.matrices[position];
            // The small matrices that a basis takes add little only to a tall one.
            let is_worth_it = !matrix.formats.is_empty() && matrix.is_tall();
            // A gain cannot be folded into a matrix that also serves as the table.
            let is_needed = stream.is_ok() && self.sites_of(position).count() > 1;
            if matrix.rows == self.vocabulary && (is_worth_it || is_needed) {
                self.whiten(position, stream.is_ok());
            }
        }
        if let Ok(stream) = stream {
            self.rotate_stream(&stream);
        }
        for node in &self.working.graph.nodes {
            if node.is(GROUP_QUERY_ATTENTION) {
                self.rotate_values(node);
            }
        }
    }

    /// Returns the residual stream, or a node that keeps it from being rotated.
    fn stream(&self) -> Result<Stream<'a>, &'a Node> {
        // What a branch that is never taken here reads would not be rotated back.
        let reads_from_outside = |node: &&Node| node.reads().len() > node.inputs.len();
        if let Some(node) = self.source.graph.nodes.iter().find(reads_from_outside) {
            return Err(node);
        }
        let stream = trace(self)?;
        let readers = stream.readers.iter().map(|&(node, _)| node);
        for node in readers.chain(stream.writers.iter().copied()) {
            let matrix = self.sites[self.id(node)].matrices[0];
            // A shared table gets a small matrix at each site to take the change. A layer that
            // writes the stream is none, even if the stream is as wide as the vocabulary.
            let rows = self.matrices[matrix].rows;
            let is_table = rows == self.vocabulary && rows != self.width;
            if !is_table && self.sites_of(matrix).count() > 1 {
                return Err(node);
            }
        }
        Ok(stream)
    }

    /// Moves a table's rows to a basis of their own. Each site that reads it gets a small matrix to
    /// convert, after a lookup or before a product.
    ///
    /// onnxruntime rounds the input of each packed product to int8. Without a rotation that would
    /// ruin the first of the two, whose input has outliers, so the small matrices stay float. Such
    /// models also tend to have all logits far from 0, which would make the second coarse, so their
    /// tables are centred.
    fn whiten(&mut self, position: usize, is_rotated: bool) {
        let table = &mut self.matrices[position];
        let centre = (!is_rotated).then(|| table.with_source(mean_row));
        let offsets = centre.clone().unwrap_or_else(|| vec![0.0; table.columns]);
        let Basis { map, inverse } = table.with_source(|rows| whitening(rows, &offsets));
        if let Some(centre) = &centre {
            table.change(Along::Rows, Change::Shift(centre.clone()));
        }
        let map = Arc::new(map);
        table.change(Along::Rows, Change::Map { map, start: 0 });
        let centre = centre.map(|centre| Tensor::from_f32(&[centre.len()], centre));
        let own_format = table.formats.last().filter(|_| is_rotated);
        let widest = own_format.map(|&format| Format {
            dtype: DType::Int8,
            ..format
        });
        let name = table.name.clone();

        let sites = self.sites.values_mut();
        for site in sites.filter(|site| site.matrices == [position]) {
            let mut converter = if site.is_lookup() {
                site.matrices.push(self.matrices.len());
                Matrix::from_values(&format!("{name}_from_basis"), inverse.as_ref())
            } else {
                site.matrices.insert(0, self.matrices.len());
                Matrix::from_values(&format!("{name}_to_basis"), inverse.transpose())
            };
            site.centre.clone_from(&centre);
            converter.formats.extend(widest);
            converter.is_pinned = true;
            self.matrices.push(converter);
        }
    }

    fn rotate_stream(&mut self, stream: &Stream<'a>) {
        let rotation = Change::Map {
            map: Arc::new(rotation(self.width)),
            start: 0,
        };
        for &(node, gain) in &stream.readers {
            let gain = gain.and_then(|(node, index)| self.constant(node, index));
            let folded = gain.map(|gain| Change::Scale(gain.to_f32().into_owned()));
            let first = self.sites[self.id(node)].matrices[0];
            for change in folded.into_iter().chain([rotation.clone()]) {
                self.matrices[first].change(Along::Rows, change);
            }
        }
        for (node, index) in stream.readers.iter().filter_map(|&(_, gain)| gain) {
            if let Some(gain) = self.constant(node, index) {
                let ones = Tensor::from_f32(gain.shape(), vec![1.0; gain.len()]);
                self.set_constant(node, index, ones);
            }
        }
        for &node in &stream.writers {
            let site = &self.sites[self.id(node)];
            let (last, along) = match site.matrices[..] {
                [table] if site.is_lookup() => (table, Along::Rows),
                _ => (site.matrices[site.matrices.len() - 1], Along::Columns),
            };
            self.matrices[last].change(along, rotation.clone());
        }
        for &(node, index) in &stream.offsets {
            self.change_constant(node, index, &rotation);
        }
    }

    fn change_constant(&mut self, node: &'a Node, index: usize, change: &Change) {
        if let Some(vector) = self.constant(node, index) {
            self.set_constant(node, index, change.of_vector(vector));
        }
    }

    /// Rotates each head's values, if one layer makes them and one reads what attention makes of
    /// them.
    fn rotate_values(&mut self, attention: &'a Node) -> Option<()> {
        let after = self.own_matrix(self.only_reader(attention.output(0)?)?)?;
        let heads = usize::try_from(attention.int("num_heads")?).ok()?;
        let value_heads = usize::try_from(attention.int("kv_num_heads")?).ok()?;
        let head_size = self.matrices[after].columns.checked_div(heads)?;

        // Without an input of their own, the values follow the queries and the keys.
        let values = attention.input(2).or(attention.input(0))?;
        self.only_reader(values)?;
        let mut layer = self.use_def().producer(values)?;
        let mut bias = layer.input(2).map(|_| (layer, 2));
        if layer.is("Add") {
            let index = (0..2).find(|&index| self.constant(layer, index).is_some())?;
            bias = Some((layer, index));
            let product = layer.input(1 - index)?;
            self.only_reader(product)?;
            layer = self.use_def().producer(product)?;
            layer.input(2).is_none().then_some(())?;
        }
        let before = self.own_matrix(layer)?;
        let channels = self.matrices[before].rows;
        if let Some((node, index)) = bias {
            (self.constant(node, index)?.len() == channels).then_some(())?;
        }

        let map = Arc::new(rotation(head_size));
        let of_values = Change::Map {
            map: Arc::clone(&map),
            start: channels.checked_sub(value_heads * head_size)?,
        };
        if let Some((node, index)) = bias {
            self.change_constant(node, index, &of_values);
        }
        self.matrices[before].change(Along::Columns, of_values);
        self.matrices[after].change(Along::Rows, Change::Map { map, start: 0 });
        Some(())
    }
}
