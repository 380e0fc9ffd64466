// The GEMV of a dense matrix, by its format. Defines: WIDTH, ROWS, SPAN (for quantised ones) and FLOAT_SPAN.
#pragma once
#include "float_matvec.cuh"
#include "matvec.cuh"

template <class F, class In, bool kInt8, bool kQuantised = F::quantised>
struct DenseMatVec : MatVec<F, WIDTH, ROWS, SPAN, In, kInt8> {};

template <class F, class In, bool kInt8>
struct DenseMatVec<F, In, kInt8, false> : FloatMatVec<F, WIDTH, ROWS, FLOAT_SPAN, In> {};
