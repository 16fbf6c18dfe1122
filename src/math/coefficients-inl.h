// Written by tools/fit_polynomials.py; do not edit. The constant term comes first.

// 2^f = 1 + f P(f). Fitted by tools/fit_polynomials.py.
template <class T>
inline constexpr auto kExp2Terms =
    std::array{0.6931472f, 0.24022648f, 0.0555036f, 0.009618506f, 0.0013390806f, 0.00015326464f};
template <>
inline constexpr auto kExp2Terms<double> = std::array{
    0.6931471805599453,    0.24022650695910108,    0.05550410866482172,    0.0096181291076016,
    0.0013333558146546506, 0.00015403530449042166, 1.5252733633712281e-05, 1.3215438832958688e-06,
    1.017816016971384e-07, 7.0732335175302856e-09, 4.4388430706100535e-10};

// 2^f = 1 + f P(f). Fitted by tools/fit_polynomials.py.
inline constexpr auto kExp2BriefTerms = std::array{0.6932829f, 0.24221095f, 0.055009045f};

// e^r - 1 = r + r^2 P(r). Fitted by tools/fit_polynomials.py.
template <class T>
inline constexpr auto kExpm1Terms =
    std::array{0.49999997f, 0.16666546f, 0.041667435f, 0.008366277f, 0.0013870728f};
template <>
inline constexpr auto kExpm1Terms<double> = std::array{0.5,
                                                       0.16666666666666677,
                                                       0.04166666666666668,
                                                       0.008333333333321744,
                                                       0.0013888888888895787,
                                                       0.00019841269885526248,
                                                       2.4801587276878168e-05,
                                                       2.7557244938497853e-06,
                                                       2.75573301993532e-07,
                                                       2.5108768493184512e-08,
                                                       2.089394516878199e-09};

// log(1 + f) = f + f^2 P(f). Fitted by tools/fit_polynomials.py.
template <class T>
inline constexpr auto kLog1pTerms =
    std::array{-0.4999999f,  0.3333395f,  -0.25001764f, 0.19961965f,
               -0.16570681f, 0.14920105f, -0.14305328f, 0.08723032f};
template <>
inline constexpr auto kLog1pTerms<double> = std::array{-0.5,
                                                       0.33333333333333454,
                                                       -0.2499999999999888,
                                                       0.1999999999994571,
                                                       -0.16666666666926416,
                                                       0.14285714293901375,
                                                       -0.12499999980814519,
                                                       0.11111110511419917,
                                                       -0.10000000442389334,
                                                       0.09090933716242774,
                                                       -0.08333344154592354,
                                                       0.07691708618526556,
                                                       -0.07142024916233367,
                                                       0.06675248304454864,
                                                       -0.06269595346423908,
                                                       0.05816758990220913,
                                                       -0.05327421289040847,
                                                       0.05421667349826118,
                                                       -0.06276880778994284,
                                                       0.056835272104921036,
                                                       -0.02414621818019881};

// 2 atanh(t) = t (2 + s (2/3 + s P(s))), s = t^2. Fitted by tools/fit_polynomials.py.
template <class T>
inline constexpr auto kAtanhTerms = std::array{0.40000153f, 0.28547075f, 0.23420256f};
template <>
inline constexpr auto kAtanhTerms<double> =
    std::array{0.39999999999999974, 0.28571428571447044, 0.2222222221706992,  0.18181818927176557,
               0.15384553016828098, 0.13336464764298045, 0.11671845986458664, 0.12013618426150836};

// sin(r) = r + r s P(s), s = r^2. Fitted by tools/fit_polynomials.py.
template <class T>
inline constexpr auto kSinTerms = std::array{-0.1666665f, 0.008331838f, -0.00019473334f};
template <>
inline constexpr auto kSinTerms<double> =
    std::array{-0.16666666666666596,   0.0083333333333137,     -0.0001984126982298619,
               2.7557311384263424e-06, -2.505040648516861e-08, 1.587698753370354e-10};

// cos(r) = 1 + s P(s), s = r^2. Fitted by tools/fit_polynomials.py.
template <class T>
inline constexpr auto kCosTerms = std::array{-0.5f, 0.041666638f, -0.001388695f, 2.4392022e-05f};
template <>
inline constexpr auto kCosTerms<double> = std::array{-0.5,
                                                     0.04166666666666652,
                                                     -0.0013888888888860624,
                                                     2.4801587281355906e-05,
                                                     -2.755731208992827e-07,
                                                     2.0875426916997757e-09,
                                                     -1.1344859630781535e-11};

// tanh(r) = r (1 + s P(s)), s = r^2. Fitted by tools/fit_polynomials.py.
template <class T>
inline constexpr auto kTanhTerms = std::array{-0.33331266f, 0.13110264f};
template <>
inline constexpr auto kTanhTerms<double> =
    std::array{-0.33333333333332477, 0.13333333332779052,  -0.05396825277370453,
               0.021869370084220924, -0.00885728735620454, 0.0034445702577745392};

// -log(erfc(a)) = a + a P(a). Fitted by tools/fit_polynomials.py.
inline constexpr auto kErfExponentTerms =
    std::array{0.12837921f,    0.63661623f,   0.10281739f,     -0.01933354f,
               0.00022703395f, 0.0012328626f, -0.00037303046f, 3.9433842e-05f};

// erf(x) = x + x P(s), s = x^2. Fitted by tools/fit_polynomials.py.
inline constexpr auto kErfCenterTerms = std::array{
    0.12837916709551256,    -0.3761263890318334,    0.11283791670936467,    -0.026866170641843455,
    0.005223977595492989,   -0.0008548325412391349, 0.00012055277963927922, -1.4924410533054869e-05,
    1.6443396313787238e-06, -1.617768178468968e-07, 1.3587243608486244e-08, -7.54902737923447e-10};

// erfc(a) = e^(-a^2) P(t) / (a + 3), t = (a - 3) / (a + 3). Fitted by tools/fit_polynomials.py.
inline constexpr auto kErfcTailTerms = std::array{
    1.0740069070883398,     -0.8833944531698837,     0.5902283571040666,     -0.3104672619005271,
    0.11952776128958699,    -0.02682723462733118,    -0.0012124166844709168, 0.0030340620801799305,
    -0.0005483089855777152, -0.00027677893917052866, 0.00010755671174999797, 3.0406599434713377e-05,
    -1.745256639341756e-05, -4.787158839633403e-06,  2.731069205435684e-06,  1.0972205309808821e-06,
    -3.916913839256501e-07, -3.6821455602810524e-07, 8.951784294335003e-08,  1.2188738278032086e-07,
    -5.309310781063644e-08, -4.025047903607648e-11};

// Phi(x) = 1/2 + x P(s), s = x^2. Fitted by tools/fit_polynomials.py.
inline constexpr auto kGeluCenterTerms = std::array{
    0.39894228040143254,    -0.06649038006689625,   0.0099735570098539,    -0.001187328213795952,
    0.00011543467892146623, -9.444628987645208e-06, 6.659152232324073e-07, -4.115816733342849e-08,
    2.219670666486162e-09,  -8.871166958983209e-11};

// Phi(z) = 2^(z P(z) - 1). Fitted by tools/fit_polynomials.py.
inline constexpr auto kGeluBriefTerms =
    std::array{1.1499184f,     -0.4620542f,    0.05071785f,  0.0071658515f,
               0.00065167516f, 3.3328473e-05f, 7.194803e-07f};

// P in tanh(x) = x P(s) / Q(s), s = x^2. Fitted by tools/fit_polynomials.py.
inline constexpr auto kTanhBriefNumeratorTerms = std::array{0.999948f, 0.10241771f, 0.0006705657f};

// Its Q. Fitted by tools/fit_polynomials.py.
inline constexpr auto kTanhBriefDenominatorTerms = std::array{1.0f, 0.43543252f, 0.012819891f};

// P in Phi(z) = 2^(z (kGeluIntercept + z P(z) / Q(z)) - 1). Fitted by tools/fit_polynomials.py.
inline constexpr auto kGeluNumeratorTerms =
    std::array{-0.45922652f, 0.3037271f, -0.083542824f, 0.0087916795f};

// Its Q. Fitted by tools/fit_polynomials.py.
inline constexpr auto kGeluDenominatorTerms =
    std::array{1.0f, -0.5472704f, 0.13441175f, -0.012196736f};

inline constexpr float kGeluIntercept = 1.1511041f;

// The bits of 2 / pi, from one word before the point, as far as the largest T needs them.
template <class T>
inline constexpr auto kTwoOverPiWords = std::array<std::uint32_t, 8>{
    0x00000000, 0xa2f9836e, 0x4e441529, 0xfc2757d1, 0xf534ddc0, 0xdb629599, 0x3c439041, 0xfe5163ab};
template <>
inline constexpr auto kTwoOverPiWords<double> = std::array<std::uint64_t, 20>{
    0x0000000000000000, 0xa2f9836e4e441529, 0xfc2757d1f534ddc0, 0xdb6295993c439041,
    0xfe5163abdebbc561, 0xb7246e3a424dd2e0, 0x06492eea09d1921c, 0xfe1deb1cb129a73e,
    0xe88235f52ebb4484, 0xe99c7026b45f7e41, 0x3991d639835339f4, 0x9c845f8bbdf9283b,
    0x1ff897ffde05980f, 0xef2f118b5a0a6d1f, 0x6d367ecf27cb09b7, 0x4f463f669e5fea2d,
    0x7527bac7ebe5f17b, 0x3d0739f78a5292ea, 0x6bfb5fb11f8d5d08, 0x56033046fc7b6bab};
