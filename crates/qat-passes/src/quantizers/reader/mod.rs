//! Reads the QuantizeLinear (Q) and DequantizeLinear (DQ) nodes of a graph.
//!
//! [`Pair`] says which Q belongs to a DQ, what type and range their levels have, and whether they
//! quantize a weight. It tolerates unknown operators and shapes: it takes what is known about the
//! values as an argument, and answers `None` where that does not tell. Two views build on it:
//!
//! - [`QdqReader`] knows only the file's constants, and looks quantizers up from the nodes around
//!   them. That is how an engine's optimizer sees a model.
//! - [`ExactPair`] needs every shape, and pairs a Q with a DQ only across nodes that provably
//!   commute with quantizing. That is what fusing them into one FakeQuant takes.

mod exact;
mod graph;
mod pair;

pub use exact::ExactPair;
pub use graph::{LinearQuantizer, QdqReader, StoredWeight};
pub use pair::{ClipBounds, KnownValues, Pair, quantize_of, stated_type, stored_weight};

#[cfg(test)]
mod tests {
    use qat_graph::{DType, Facts, Tensor, UseDef};

    use super::*;
    use crate::testing::{graph, integers, model, node, producer, quantized_layer};

    #[test]
    fn a_pair_is_read_behind_an_unknown_operator() {
        let constants = [
            ("s", Tensor::scalar(0.1)),
            ("z", integers(DType::Int8, &[], &[3])),
        ];
        let nodes = [
            "u = Unheard x",
            "q = QuantizeLinear u s z",
            "y = DequantizeLinear q s z",
        ];
        let model = model(graph(&[2], &constants, nodes.map(node)), 13);
        let reader = QdqReader::new(&model);

        let quantizer = reader.quantizer(producer(&model.graph, "y")).unwrap();
        assert_eq!(quantizer.dtype, DType::Int8);
        assert_eq!(quantizer.scales, [0.1]);
        assert_eq!(quantizer.zero_point(), 3.0);
        assert!(quantizer.weight.is_none());
        assert!(
            reader
                .after(producer(&model.graph, "u"))
                .unwrap()
                .equals(&quantizer)
        );
        assert!(reader.fact("y").is_none());
    }

    #[test]
    fn a_lone_dq_on_a_constant_is_a_weight() {
        let model = model(quantized_layer(), 13);
        let reader = QdqReader::new(&model);
        let quantizer = reader.before(producer(&model.graph, "y"), 1).unwrap();
        assert_eq!(quantizer.weight, Some(StoredWeight { name: "w", rank: 2 }));
        assert_eq!(quantizer.axis(), Some(0));
        assert_eq!(reader.peak_level(&quantizer), Some(127.0));
    }

    #[test]
    fn the_tolerant_and_the_exact_pair_agree_across_a_clip_and_a_move() {
        let constants = [
            ("s", Tensor::scalar(0.1)),
            ("top", integers(DType::UInt8, &[], &[15])),
        ];
        let nodes = [
            "q = QuantizeLinear x s",
            "c = Clip q _ top",
            "t = Transpose c",
            "y = DequantizeLinear t s",
        ];
        let graph = graph(&[2, 2], &constants, nodes.map(node));
        let use_def = UseDef::new(&graph);
        let facts = Facts::of(&graph).unwrap();

        let pair = Pair::find(producer(&graph, "y"), &use_def).unwrap();
        let exact = ExactPair::find(producer(&graph, "y"), &use_def, &facts).unwrap();
        assert_eq!(pair.quantize, Some(producer(&graph, "q")));
        assert_eq!(exact.quantize, pair.quantize);
        assert_eq!(pair.spec(&facts), Some(exact.spec));
        assert_eq!(exact.spec.max, 15.0);
    }
}
