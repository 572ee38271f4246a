// The kernels. For each way to store elements and accumulators, one reduces two operands and one
// many. The operator and the operands' forms are arguments. Every thread branches alike on them, once
// for 16 bytes. A last kernel makes many copies.
//
// The arithmetic is that of docs/numerics.md, and needs --fmad=false. The source is also valid C,
// so that the stand-in driver can run it: that supplies its own versions of the first block.

typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
typedef struct { u32 x, y, z, w; } Vector;

#ifdef __CUDACC__
#define INLINE static __device__ __forceinline__
#define ENTRY extern "C" __global__ __launch_bounds__(256)
// A kernel indexes such an argument where it is, and makes no copy of it.
#define SHARED_ARGUMENT const __grid_constant__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define THREAD ((u64)blockIdx.x * blockDim.x + threadIdx.x)
#define THREADS ((u64)gridDim.x * blockDim.x)
#define SOURCE(type, address) (*(const type *)(address))
#define TARGET(type, address) (*(type *)(address))

// In assembly, since the compiler otherwise splits some of these accesses into words.
INLINE Vector get_vector(u64 at) {
    Vector v;
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(at) : "memory");
    return v;
}

INLINE void put_vector(u64 at, Vector v) {
    asm volatile("st.global.v4.u32 [%4], {%0, %1, %2, %3};"
                 : : "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "l"(at) : "memory");
}

INLINE f32 widen_f16(u16 bits) {
    f32 value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE u16 narrow_f16(f32 value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

// These mirror src/reduction.rs. FIRST ignores `with`, which makes a kernel a conversion.
enum { SUM, PROD, MIN, MAX, AND, OR, XOR, FIRST };
enum { INTO_PARTIAL = 1, FROM_PARTIAL = 2, WITH_PARTIAL = 4 };
typedef struct {
    u64 into, from, with, elems;
    u32 op, forms, ranks;
    f32 shrink;  // 1 / P, where P is the number of ranks rounded up to a power of two.
} Job;
enum { MAX_SOURCES = 16, BLOCK_THREADS = 256 };
typedef struct {
    Job job;
    u64 sources[MAX_SOURCES];
    u64 merges;  // Four bits for each source, which say how many sums it completes.
    u64 count;
} JointJob;
typedef struct { u64 to, from, bytes; } Move;
typedef struct { Move moves[MAX_SOURCES]; u64 count; } Moves;

// The accumulator of an f64 mean: the values divided by P, and those too small for that.
typedef struct { f64 shrunk, tiny; } Pair;

// Operators. Each sets a[i] to a[i] op b[i] for the first n lanes.

#define LANES(result) UNROLLED for (int i = 0; i < n; i++) a[i] = (result)

// Sums and products are taken in an unsigned type that is not promoted, so that they wrap.
#define INTEGER(T, Unsigned)                                                                       \
    INLINE T same_##T(T value, Job job) { (void)job; return value; }                               \
    INLINE T canonical_##T(T value) { return value; }                                              \
    INLINE void combine_##T(u32 op, T *a, const T *b, int n) {                                     \
        switch (op) {                                                                              \
        case SUM: LANES((T)((Unsigned)a[i] + (Unsigned)b[i])); break;                              \
        case PROD: LANES((T)((Unsigned)a[i] * (Unsigned)b[i])); break;                             \
        case MIN: LANES(a[i] < b[i] ? a[i] : b[i]); break;                                         \
        case MAX: LANES(a[i] > b[i] ? a[i] : b[i]); break;                                         \
        case AND: LANES(a[i] & b[i]); break;                                                       \
        case OR: LANES(a[i] | b[i]); break;                                                        \
        case XOR: LANES(a[i] ^ b[i]); break;                                                       \
        }                                                                                          \
    }

#define FLOAT(T, Bits, SIGN, INFINITE, QUIET)                                                      \
    typedef union { T value; Bits bits; } Pun_##T;                                                 \
    INLINE Bits bits_##T(T value) { Pun_##T pun; pun.value = value; return pun.bits; }             \
    INLINE T make_##T(Bits bits) { Pun_##T pun; pun.bits = bits; return pun.value; }               \
    INLINE T abs_##T(T value) { return make_##T(bits_##T(value) & ~SIGN); }                        \
    INLINE T same_##T(T value, Job job) { (void)job; return value; }                               \
    /* Chosen as integers, since a compiler may take one float NaN for another. */                 \
    INLINE T canonical_##T(T value) {                                                              \
        return make_##T(value != value ? QUIET : bits_##T(value));                                 \
    }                                                                                              \
    INLINE T settle_##T(T value, Job job) { (void)job; return canonical_##T(value); }              \
    /* The choices differ only for unlike zeros and for NaN. Merging keeps the minus, or NaN. */   \
    INLINE T min_##T(T a, T b) {                                                                   \
        return make_##T(bits_##T(a < b ? a : b) | bits_##T(b < a ? b : a));                        \
    }                                                                                              \
    /* sum / divisor, limited to max if the sum is finite. */                                      \
    INLINE T divide_##T(T sum, T divisor, T max) {                                                 \
        T size = abs_##T(sum), quotient = sum / divisor;                                           \
        T limit = make_##T(bits_##T(max) | (bits_##T(sum) & SIGN));                                \
        return ((size >= max * divisor) & (bits_##T(size) < INFINITE)) ? limit : quotient;         \
    }                                                                                              \
    INLINE void combine_##T(u32 op, T *a, const T *b, int n) {                                     \
        switch (op) {                                                                              \
        case SUM: LANES(a[i] + b[i]); break;                                                       \
        case PROD: LANES(a[i] * b[i]); break;                                                      \
        case MIN: LANES(min_##T(a[i], b[i])); break;                                               \
        case MAX: LANES(-min_##T(-a[i], -b[i])); break;                                            \
        }                                                                                          \
    }

INTEGER(i8, u32) INTEGER(u8, u32) INTEGER(i16, u32) INTEGER(u16, u32)
INTEGER(i32, u32) INTEGER(u32, u32) INTEGER(i64, u64) INTEGER(u64, u64)
FLOAT(f32, u32, 0x80000000u, 0x7f800000u, 0x7fc00000u)
FLOAT(f64, u64, 0x8000000000000000ull, 0x7ff0000000000000ull, 0x7ff8000000000000ull)

INLINE Pair pair(f64 shrunk, f64 tiny) {
    Pair both = {shrunk, tiny};
    return both;
}

INLINE Pair canonical_Pair(Pair sum) {
    return pair(canonical_f64(sum.shrunk), canonical_f64(sum.tiny));
}

INLINE void combine_Pair(u32 op, Pair *a, const Pair *b, int n) {
    (void)op;
    LANES(pair(a[i].shrunk + b[i].shrunk, a[i].tiny + b[i].tiny));
}

// Formats: how a plain element becomes an accumulator, and back.

INLINE f32 from_f16(u16 bits, Job job) { (void)job; return widen_f16(bits); }
INLINE u16 to_f16(f32 value, Job job) {
    (void)job;
    u16 bits = narrow_f16(value);
    return value != value ? 0x7e00 : bits;
}

INLINE f32 from_bf16(u16 bits, Job job) { (void)job; return make_f32((u32)bits << 16); }
INLINE u16 to_bf16(f32 value, Job job) {
    u32 bits = bits_f32(settle_f32(value, job));
    return (u16)((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

INLINE u16 to_mean_f16(f32 sum, Job job) {
    return to_f16(divide_f32(sum, (f32)job.ranks, 65504.0f), job);
}

INLINE f32 from_mean_bf16(u16 bits, Job job) { return from_bf16(bits, job) * job.shrink; }
INLINE u16 to_mean_bf16(f32 sum, Job job) {
    return to_bf16(divide_f32(sum, (f32)job.ranks * job.shrink, make_f32(0x7f7f0000)), job);
}

INLINE f64 from_mean_f32(f32 value, Job job) { (void)job; return value; }
INLINE f32 to_mean_f32(f64 sum, Job job) {
    return canonical_f32((f32)divide_f64(sum, job.ranks, make_f32(0x7f7fffff)));
}

INLINE f64 power_of_two(int exponent) { return make_f64((u64)(1023 + exponent) << 52); }

// The unused half holds -0, which unlike +0 leaves every sum as it is.
INLINE Pair from_mean_f64(f64 value, Job job) {
    int tiny = abs_f64(value) < power_of_two(-900);
    return pair((tiny ? -0.0 : value) * (f64)job.shrink, tiny ? value : -0.0);
}

INLINE f64 to_mean_f64(Pair sum, Job job) {
    f64 count = job.ranks, grow = power_of_two(127 - (int)(bits_f32(job.shrink) >> 23));
    int huge = abs_f64(sum.shrunk) >= power_of_two(900);
    f64 whole = huge ? sum.shrunk : sum.shrunk * grow + sum.tiny;
    f64 divisor = huge ? count * (f64)job.shrink : count;
    return canonical_f64(divide_f64(whole, divisor, make_f64(0x7fefffffffffffffull)));
}

// Access to one element of any alignment. A GPU faults on a load that is not naturally aligned.

#define UNALIGNED(T, Bits)                                                                         \
    typedef union { T value; Bits bits; } Word_##T;                                                \
    INLINE T get_##T(u64 at) {                                                                     \
        if (at % sizeof(T) == 0) return SOURCE(T, at);                                             \
        Word_##T word;                                                                             \
        word.bits = 0;                                                                             \
        ROLLED for (u32 i = 0; i < sizeof(T); i++) word.bits |= (Bits)SOURCE(u8, at + i) << 8 * i; \
        return word.value;                                                                         \
    }                                                                                              \
    INLINE void put_##T(u64 at, T value) {                                                         \
        if (at % sizeof(T) == 0) { TARGET(T, at) = value; return; }                                \
        Word_##T word;                                                                             \
        word.value = value;                                                                        \
        ROLLED for (u32 i = 0; i < sizeof(T); i++) TARGET(u8, at + i) = (u8)(word.bits >> 8 * i);  \
    }

UNALIGNED(i8, u8) UNALIGNED(u8, u8) UNALIGNED(i16, u16) UNALIGNED(u16, u16) UNALIGNED(i32, u32)
UNALIGNED(u32, u32) UNALIGNED(i64, u64) UNALIGNED(u64, u64) UNALIGNED(f32, u32) UNALIGNED(f64, u64)

INLINE Pair get_Pair(u64 at) { return pair(get_f64(at), get_f64(at + 8)); }
INLINE void put_Pair(u64 at, Pair sum) { put_f64(at, sum.shrunk); put_f64(at + 8, sum.tiny); }

// The loop. A block is 16 bytes of plain elements, or 32 of wide accumulators. Blocks start `head`
// elements in, where all operands reach a 16-byte boundary together. The elements before and after
// the blocks go one by one, and so do all of them if there is no such place.

typedef struct { u64 head, blocks; } Split;

INLINE Split split(Job job, u64 bytes, u32 forms) {
    u64 into = forms & INTO_PARTIAL ? 2 : 1, from = forms & FROM_PARTIAL ? 2 : 1;
    u64 with = forms & WITH_PARTIAL ? 2 : 1;
    // Only a plain operand fixes the head, since a wide one has two boundaries in each block.
    u64 gap = into == 1 ? -job.into % 16 : from == 1 ? -job.from % 16
            : with == 1 ? -job.with % 16 : -job.into % 16 / 2;
    u64 starts = (job.into + gap * into) | (job.from + gap * from) | (job.with + gap * with);
    Split parts = {gap / bytes, 0};
    if (starts % 16 == 0 && gap % bytes == 0 && parts.head < job.elems)
        parts.blocks = (job.elems - parts.head) / (16 / bytes);
    return parts;
}

// A sum of many keeps its unfinished subtrees on a stack of registers, whose top is entry 0.
enum { STACK = 5 };
#define PUSH(stack, n)                                                                             \
    UNROLLED for (int at = STACK - 1; at > 0; at--)                                                \
        UNROLLED for (int i = 0; i < n; i++) stack[at][i] = stack[at - 1][i]
#define MERGE(Lane, stack, n)                                                                      \
    ROLLED for (u32 left = joint.merges >> 4 * source & 15; left; left--) {                        \
        combine_##Lane(op, stack[0], stack[1], n);                                                 \
        UNROLLED for (int at = 1; at < STACK - 1; at++)                                            \
            UNROLLED for (int i = 0; i < n; i++) stack[at][i] = stack[at + 1][i];                  \
    }

// Without WIDE, both forms are stored as Plain. With no second source, `with` repeats `from`.
#define KERNEL(name, Plain, Lane, WIDE, decode, encode)                                            \
    enum { N_##name = 16 / sizeof(Plain) };                                                        \
    typedef union { Vector v[2]; Plain plain[N_##name]; Lane partial[N_##name]; } Block_##name;    \
    INLINE Block_##name fetch_##name(u64 base, u64 index, u32 partial) {                           \
        u64 at = base + index * (partial ? sizeof(Lane) : sizeof(Plain));                          \
        Block_##name block = {{get_vector(at), {0, 0, 0, 0}}};                                     \
        if (partial) block.v[1] = get_vector(at + 16);                                             \
        return block;                                                                              \
    }                                                                                              \
    INLINE void unpack_##name(Lane *a, Block_##name block, u32 partial, Job job) {                 \
        const int n = N_##name;                                                                    \
        if (partial) { LANES(block.partial[i]); } else { LANES(decode(block.plain[i], job)); }     \
    }                                                                                              \
    INLINE void store_##name(const Lane *lanes, u64 index, u32 partial, Job job) {                 \
        Block_##name block;                                                                        \
        if (partial) {                                                                             \
            UNROLLED for (int i = 0; i < N_##name; i++)                                            \
                block.partial[i] = canonical_##Lane(lanes[i]);                                     \
            put_vector(job.into + index * sizeof(Lane), block.v[0]);                               \
            put_vector(job.into + index * sizeof(Lane) + 16, block.v[1]);                          \
        } else {                                                                                   \
            UNROLLED for (int i = 0; i < N_##name; i++) block.plain[i] = encode(lanes[i], job);    \
            put_vector(job.into + index * sizeof(Plain), block.v[0]);                              \
        }                                                                                          \
    }                                                                                              \
    INLINE Lane read_##name(u64 base, u64 index, u32 partial, Job job) {                           \
        if (partial) return get_##Lane(base + index * sizeof(Lane));                               \
        return decode(get_##Plain(base + index * sizeof(Plain)), job);                             \
    }                                                                                              \
    INLINE void write_##name(Lane value, u64 index, u32 partial, Job job) {                        \
        if (partial) put_##Lane(job.into + index * sizeof(Lane), canonical_##Lane(value));         \
        else put_##Plain(job.into + index * sizeof(Plain), encode(value, job));                    \
    }                                                                                              \
    ENTRY void reduce_##name(Job job) {                                                            \
        const u32 forms = WIDE ? job.forms : 0, op = WIDE && job.op != PROD ? (u32)SUM : job.op;   \
        const Split parts = split(job, sizeof(Plain), forms);                                      \
        const u64 body = parts.blocks * N_##name;                                                  \
        ROLLED for (u64 block = THREAD; block < parts.blocks; block += THREADS) {                  \
            u64 index = parts.head + block * N_##name;                                             \
            /* Both loads are under way before either is used. */                                  \
            Block_##name from = fetch_##name(job.from, index, forms & FROM_PARTIAL);               \
            Block_##name with = {{{0, 0, 0, 0}, {0, 0, 0, 0}}};                                    \
            if (job.op != FIRST) with = fetch_##name(job.with, index, forms & WITH_PARTIAL);       \
            Lane a[N_##name], b[N_##name];                                                         \
            unpack_##name(a, from, forms & FROM_PARTIAL, job);                                     \
            if (job.op != FIRST) {                                                                 \
                unpack_##name(b, with, forms & WITH_PARTIAL, job);                                 \
                combine_##Lane(op, a, b, N_##name);                                                \
            }                                                                                      \
            store_##name(a, index, forms & INTO_PARTIAL, job);                                     \
        }                                                                                          \
        ROLLED for (u64 rest = THREAD; rest < job.elems - body; rest += THREADS) {                 \
            u64 index = rest < parts.head ? rest : rest + body;                                    \
            Lane a = read_##name(job.from, index, forms & FROM_PARTIAL, job);                      \
            if (job.op != FIRST) {                                                                 \
                Lane b = read_##name(job.with, index, forms & WITH_PARTIAL, job);                  \
                combine_##Lane(op, &a, &b, 1);                                                     \
            }                                                                                      \
            write_##name(a, index, forms & INTO_PARTIAL, job);                                     \
        }                                                                                          \
    }                                                                                              \
    ENTRY void joint_##name(SHARED_ARGUMENT JointJob joint) {                                      \
        const Job job = joint.job;                                                                 \
        const u32 forms = WIDE ? job.forms : 0, op = WIDE && job.op != PROD ? (u32)SUM : job.op;   \
        const u32 count = (u32)joint.count;                                                        \
        Split parts = split(job, sizeof(Plain), forms);                                            \
        ROLLED for (u32 source = 1; source < count; source++)                                      \
            if ((joint.sources[source] - job.from) % 16) parts.blocks = 0;                         \
        const u64 body = parts.blocks * N_##name;                                                  \
        Lane stack[STACK][N_##name] = {0};                                                         \
        ROLLED for (u64 block = THREAD; block < parts.blocks; block += THREADS) {                  \
            u64 index = parts.head + block * N_##name;                                             \
            Block_##name next = fetch_##name(job.from, index, 0);                                  \
            ROLLED for (u32 source = 0; source < count; source++) {                                \
                /* The next load is under way while this source is added. */                       \
                Block_##name current = next;                                                       \
                if (source + 1 < count) next = fetch_##name(joint.sources[source + 1], index, 0);  \
                PUSH(stack, N_##name);                                                             \
                unpack_##name(stack[0], current, 0, job);                                          \
                MERGE(Lane, stack, N_##name)                                                       \
            }                                                                                      \
            store_##name(stack[0], index, forms & INTO_PARTIAL, job);                              \
        }                                                                                          \
        ROLLED for (u64 rest = THREAD; rest < job.elems - body; rest += THREADS) {                 \
            u64 index = rest < parts.head ? rest : rest + body;                                    \
            ROLLED for (u32 source = 0; source < count; source++) {                                \
                PUSH(stack, 1);                                                                    \
                stack[0][0] = read_##name(joint.sources[source], index, 0, job);                   \
                MERGE(Lane, stack, 1)                                                              \
            }                                                                                      \
            write_##name(stack[0][0], index, forms & INTO_PARTIAL, job);                           \
        }                                                                                          \
    }

KERNEL(i8, i8, i8, 0, same_i8, same_i8)
KERNEL(u8, u8, u8, 0, same_u8, same_u8)
KERNEL(i16, i16, i16, 0, same_i16, same_i16)
KERNEL(u16, u16, u16, 0, same_u16, same_u16)
KERNEL(i32, i32, i32, 0, same_i32, same_i32)
KERNEL(u32, u32, u32, 0, same_u32, same_u32)
KERNEL(i64, i64, i64, 0, same_i64, same_i64)
KERNEL(u64, u64, u64, 0, same_u64, same_u64)
KERNEL(f16, u16, f32, 0, from_f16, to_f16)
KERNEL(bf16, u16, f32, 0, from_bf16, to_bf16)
KERNEL(f32, f32, f32, 0, same_f32, settle_f32)
KERNEL(f64, f64, f64, 0, same_f64, settle_f64)
KERNEL(wide_f16, u16, f32, 1, from_f16, to_f16)
KERNEL(wide_bf16, u16, f32, 1, from_bf16, to_bf16)
KERNEL(mean_f16, u16, f32, 1, from_f16, to_mean_f16)
KERNEL(mean_bf16, u16, f32, 1, from_mean_bf16, to_mean_bf16)
KERNEL(mean_f32, f32, f64, 1, from_mean_f32, to_mean_f32)
KERNEL(mean_f64, f64, Pair, 1, from_mean_f64, to_mean_f64)

// The blocks take the copies in turn, so that all sources are read at once. There are as many for each.
// A copy moves the widest words on whose boundaries both of its ends can be at once.
ENTRY void copy_all(SHARED_ARGUMENT Moves all) {
    const u64 block = THREAD / BLOCK_THREADS, threads = THREADS / all.count;
    const u64 first = block / all.count * BLOCK_THREADS + THREAD % BLOCK_THREADS;
    const Move move = all.moves[block % all.count];
    const u64 apart = move.to - move.from;
    const u64 width = apart % 16 == 0 ? 16 : apart % 4 == 0 ? 4 : apart % 2 == 0 ? 2 : 1;
    const u64 head = -move.to & (width - 1);
    const u64 body = head < move.bytes ? (move.bytes - head) & ~(width - 1) : 0;
    ROLLED for (u64 at = head + first * width; at < head + body; at += threads * width) {
        if (width == 16) put_vector(move.to + at, get_vector(move.from + at));
        else if (width == 4) TARGET(u32, move.to + at) = SOURCE(u32, move.from + at);
        else if (width == 2) TARGET(u16, move.to + at) = SOURCE(u16, move.from + at);
        else TARGET(u8, move.to + at) = SOURCE(u8, move.from + at);
    }
    ROLLED for (u64 rest = first; rest < move.bytes - body; rest += threads) {
        u64 at = rest < head ? rest : rest + body;
        TARGET(u8, move.to + at) = SOURCE(u8, move.from + at);
    }
}
