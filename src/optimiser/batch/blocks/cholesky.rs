//! The Cholesky factorisation `A = L Lᵀ`, on lower triangles that are packed row by row.

/// The minimum of a pivot, relative to its diagonal element. A smaller one is rounding error.
const MIN_RELATIVE_PIVOT: f64 = 1e-12;

/// Returns the offset of `row` in a packed triangle, which is also the length of a triangle of
/// `row` rows.
pub(super) fn get_row_offset(row: usize) -> usize {
    row * (row + 1) / 2
}

/// Returns `x · y`, summed in an order that is the same on every processor.
pub(super) fn dot(x: &[f64], y: &[f64]) -> f64 {
    let ((x_chunks, x_rest), (y_chunks, y_rest)) = (x.as_chunks::<8>(), y.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (x, y) in x_chunks.iter().zip(y_chunks) {
        sums = std::array::from_fn(|lane| sums[lane] + x[lane] * y[lane]);
    }
    sums.iter().sum::<f64>() + x_rest.iter().zip(y_rest).map(|(x, y)| x * y).sum::<f64>()
}

/// `y += factor * x`
pub(super) fn axpy(factor: f64, x: &[f64], y: &mut [f64]) {
    y.iter_mut().zip(x).for_each(|(y, x)| *y += factor * x);
}

/// The factor `L`, with the reciprocal of each diagonal element in its place.
#[derive(Debug, Default)]
pub(super) struct Cholesky(Vec<f64>);

impl Cholesky {
    /// Factorises the matrix of `len` rows whose element `(i, j)`, for `j <= i`, is
    /// `get_element(i, j)`. Its diagonal must be positive.
    pub(super) fn factorise(len: usize, get_element: impl Fn(usize, usize) -> f64) -> Self {
        let (mut factor, mut row) = (Self(Vec::with_capacity(get_row_offset(len))), Vec::new());
        for i in 0..len {
            row.clear();
            row.extend((0..i).map(|j| get_element(i, j)));
            factor.solve_lower(&mut row);
            let diagonal = get_element(i, i);
            let mut pivot = diagonal - dot(&row, &row);
            if pivot < MIN_RELATIVE_PIVOT * diagonal {
                // Dividing by rounding error would corrupt the later rows, so this one is decoupled.
                row.fill(0.0);
                pivot = diagonal;
            }
            factor.0.extend(&row);
            factor.0.push(pivot.sqrt().recip());
        }
        factor
    }

    /// `x = L⁻¹ x`
    pub(super) fn solve_lower(&self, x: &mut [f64]) {
        for i in 0..x.len() {
            let row = &self.0[get_row_offset(i)..][..=i];
            x[i] = (x[i] - dot(&row[..i], &x[..i])) * row[i];
        }
    }

    /// `x = L⁻ᵀ x`
    pub(super) fn solve_upper(&self, x: &mut [f64]) {
        for i in (0..x.len()).rev() {
            let row = &self.0[get_row_offset(i)..][..=i];
            x[i] *= row[i];
            axpy(-x[i], &row[..i], &mut x[..i]);
        }
    }

    /// `x = A⁻¹ x`
    pub(super) fn solve(&self, x: &mut [f64]) {
        self.solve_lower(x);
        self.solve_upper(x);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn solve_inverts_the_matrix() {
        const LEN: usize = 21;
        let get_element = |i: usize, j: usize| 0.9f64.powi(i.abs_diff(j) as i32);
        let expected = Vec::from_iter((0..LEN).map(|i| (i as f64).sin()));
        let multiply_row = |i| (0..LEN).map(|j| get_element(i, j) * expected[j]).sum::<f64>();
        let mut actual = Vec::from_iter((0..LEN).map(multiply_row));
        Cholesky::factorise(LEN, get_element).solve(&mut actual);
        assert!(actual.iter().zip(&expected).all(|(x, y)| (x - y).abs() < 1e-12), "{actual:?}");
    }
}
