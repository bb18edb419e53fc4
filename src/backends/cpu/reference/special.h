// The functions that the C library lacks, with PyTorch's values where they are singular.
#ifndef LZ_BACKENDS_CPU_REFERENCE_SPECIAL_H_
#define LZ_BACKENDS_CPU_REFERENCE_SPECIAL_H_

double lz_inverse_erf(double y);
// Unlike lgamma, it writes no global.
double lz_log_gamma(double x);
double lz_psi(double x);
// The sum of (q + k)^-s over k = 0, 1, ...
double lz_hurwitz_zeta(double s, double q);

#endif  // LZ_BACKENDS_CPU_REFERENCE_SPECIAL_H_
