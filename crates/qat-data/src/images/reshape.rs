//! Fits an image to the shape that an input declares.

use qat_graph::Extent;

/// The shape that one image takes in an input whose axes after the batch are `declared`.
///
/// Axes of size 1 may come and go, and the image may be flattened or unflattened. Nothing else is
/// tried: reshaping `[32, 32, 3]` to `[3, 32, 32]` would silently scramble the pixels.
pub fn fit(image: &[usize], declared: &[Extent]) -> Option<Vec<usize>> {
    let squeezed: Vec<usize> = image.iter().copied().filter(|&size| size != 1).collect();
    let pixels: usize = image.iter().product();
    let unflattened = || {
        let sizes: Vec<usize> = declared.iter().map(Extent::size).collect::<Option<_>>()?;
        (squeezed.len() == 1 && qat_graph::element_count(&sizes).ok()? == pixels).then_some(sizes)
    };
    [image, &squeezed, &[pixels]]
        .into_iter()
        .find_map(|sizes| pad_with_ones(sizes, declared))
        .or_else(unflattened)
}

/// Adds axes of size 1 until the sizes fit the declared ones. Where there is a choice the ones go
/// first, because ONNX puts channels first.
fn pad_with_ones(sizes: &[usize], declared: &[Extent]) -> Option<Vec<usize>> {
    let Some((extent, earlier)) = declared.split_last() else {
        return sizes.is_empty().then(Vec::new);
    };
    let ending_in = |size: usize, rest: &[usize]| {
        if extent.size().is_some_and(|fixed| fixed != size) {
            return None;
        }
        let mut shape = pad_with_ones(rest, earlier)?;
        shape.push(size);
        Some(shape)
    };
    sizes
        .split_last()
        .and_then(|(&size, rest)| ending_in(size, rest))
        .or_else(|| ending_in(1, sizes))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 0 stands for a dynamic axis.
    fn fitted(image: &[usize], declared: &[usize]) -> Option<Vec<usize>> {
        fit(
            image,
            &declared
                .iter()
                .map(|&size| Extent::from((size > 0).then_some(size)))
                .collect::<Vec<_>>(),
        )
    }

    #[test]
    fn images_gain_axes_of_one_or_are_flattened() {
        assert_eq!(fitted(&[4, 6], &[24]).unwrap(), [24]);
        assert_eq!(fitted(&[4, 6], &[0]).unwrap(), [24]);
        assert_eq!(fitted(&[4, 6], &[1, 24]).unwrap(), [1, 24]);
        assert_eq!(fitted(&[4, 6], &[0, 0, 0]).unwrap(), [1, 4, 6]);
        assert_eq!(fitted(&[4, 6], &[0, 0, 1]).unwrap(), [4, 6, 1]);
        assert_eq!(fitted(&[4, 4], &[4, 4, 0]).unwrap(), [4, 4, 1]);
        assert_eq!(fitted(&[4, 6, 1], &[1, 4, 6]).unwrap(), [1, 4, 6]);
        assert_eq!(fitted(&[24], &[1, 4, 6]).unwrap(), [1, 4, 6]);
    }

    #[test]
    fn pixels_are_never_scrambled() {
        assert_eq!(fitted(&[4, 6], &[6, 4]), None);
        assert_eq!(fitted(&[4, 6], &[3, 0, 0]), None);
        assert_eq!(fitted(&[4, 6, 3], &[3, 4, 6]), None);
    }
}
