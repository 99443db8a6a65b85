//! SplitMix64 (Steele, Lea and Flood, 2014). Initial weights and the order of training rows come
//! from it, so its values must never change.

/// The step between states: 2⁶⁴ over the golden ratio.
const GAMMA: u64 = 0x9e37_79b9_7f4a_7c15;

/// Output number `index` of the generator that starts from `seed`.
///
/// ```
/// assert_eq!(meshloom_ir::splitmix::output(0, 0), 0xe220_a839_7b1d_cdaf);
/// ```
#[inline]
pub fn output(seed: u64, index: u64) -> u64 {
    mix(seed.wrapping_add(index.wrapping_add(1).wrapping_mul(GAMMA)))
}

/// The generator's finaliser: a bijection in which each bit of `value` affects all others.
#[inline]
pub fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}
