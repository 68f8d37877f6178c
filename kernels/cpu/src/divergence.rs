//! The KL divergence between two models' rows of logits, and its gradient.

use rayon::prelude::*;

use crate::chain::{exp, row_maximum, row_sum};
use crate::loss::{PIECE, exponentials};
use crate::simd::multiversion;
use crate::tasks::GRAIN;

/// Both models' logits, row by row.
#[derive(Clone, Copy)]
pub struct LogitPair<'a> {
    /// Those of the model that trains.
    pub student: &'a [f32],
    /// Those of the model that it imitates.
    pub teacher: &'a [f32],
    /// What both are multiplied by before their softmax. It is positive.
    pub sharpness: f32,
}

impl LogitPair<'_> {
    /// Writes each row's divergence of the student from the teacher.
    pub fn divergence(self, losses: &mut [f32]) {
        let classes = self.class_count(losses.len());
        losses
            .par_iter_mut()
            .enumerate()
            .with_min_len(GRAIN.div_ceil(classes))
            .for_each(|(row, loss)| *loss = row_divergence(self.row(row, classes)));
    }

    /// Writes the gradient `dx` of the student's logits, from that of each row's divergence.
    pub fn gradient(self, dy: &[f32], dx: &mut [f32]) {
        let classes = self.class_count(dy.len());
        assert_eq!(dx.len(), self.student.len());
        dx.par_chunks_mut(classes)
            .enumerate()
            .with_min_len(GRAIN.div_ceil(classes))
            .for_each(|(row, dx)| row_gradient(self.row(row, classes), dy[row], dx));
    }

    fn class_count(self, rows: usize) -> usize {
        assert!(
            self.student.len() == self.teacher.len() && self.student.len().is_multiple_of(rows),
            "the logits do not make {rows} rows"
        );
        self.student.len() / rows
    }

    fn row(self, row: usize, classes: usize) -> Self {
        Self {
            student: &self.student[row * classes..][..classes],
            teacher: &self.teacher[row * classes..][..classes],
            sharpness: self.sharpness,
        }
    }
}

multiversion! {
    fn row_divergence<V>(row: LogitPair) -> f32 {
        let student_peak = row_maximum(row.student);
        let teacher_peak = row_maximum(row.teacher);
        let mut piece = [0.0; PIECE];
        // The divergence is a small difference of these, so they are summed in double precision.
        let mut student_sum = 0.0;
        let mut teacher_sum = 0.0;
        let mut gap_sum = 0.0;
        for (student, teacher) in row.student.chunks(PIECE).zip(row.teacher.chunks(PIECE)) {
            let piece = &mut piece[..student.len()];
            student_sum += f64::from(exponentials::<V>(student, student_peak, row.sharpness, piece));
            teacher_sum += f64::from(exponentials::<V>(teacher, teacher_peak, row.sharpness, piece));
            for ((weight, student), teacher) in piece.iter_mut().zip(student).zip(teacher) {
                *weight *= (teacher - teacher_peak) - (student - student_peak);
            }
            gap_sum += f64::from(row_sum::<V>(piece));
        }
        let mean_gap = f64::from(row.sharpness) * gap_sum / teacher_sum;
        (mean_gap + (student_sum / teacher_sum).ln()) as f32
    }
}

multiversion! {
    fn row_gradient<V>(row: LogitPair, dy: f32, dx: &mut [f32]) {
        let LogitPair { student, teacher, sharpness } = row;
        let teacher_peak = row_maximum(teacher);
        let teacher_factor = dy * sharpness / exponentials::<V>(teacher, teacher_peak, sharpness, dx);
        let student_sum = exponentials::<V>(student, row_maximum(student), sharpness, dx);
        let student_factor = dy * sharpness / student_sum;
        for (slope, teacher) in dx.iter_mut().zip(teacher) {
            let weight = exp::<V>((teacher - teacher_peak) * sharpness);
            *slope = *slope * student_factor - weight * teacher_factor;
        }
    }
}
