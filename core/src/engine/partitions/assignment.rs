//! Computes a member's consumer priorities.

use std::cmp::Reverse;

/// Returns the `x-priority` of the member at `member_index`, for each partition.
///
/// The members from 0 to any index share the partitions evenly. Each member takes its share from
/// the earlier ones and outranks them there, so those never change their priorities.
pub(super) fn compute_priorities(partition_count: usize, member_index: usize) -> Vec<i32> {
    let mut owned_partitions = vec![Vec::from_iter(0..partition_count)];
    let mut priorities = vec![0; partition_count];
    if member_index >= partition_count {
        return priorities;
    }
    for member_count in 2..=member_index + 1 {
        let take_from_largest =
            |_| owned_partitions.iter_mut().min_by_key(|owned| Reverse(owned.len()))?.pop();
        let share = (0..partition_count / member_count).filter_map(take_from_largest).collect();
        owned_partitions.push(share);
    }
    for partition_index in &owned_partitions[member_index] {
        priorities[*partition_index] = member_index as i32 + 1;
    }
    priorities
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::seeded;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn each_join_balances_the_partitions_and_moves_only_the_new_share(
            partition_count in 1..=64_usize,
            max_member_count in 1..=20_usize,
        ) {
            let mut owners = vec![(0, usize::MAX); partition_count];
            for member_index in 0..max_member_count {
                let priorities = compute_priorities(partition_count, member_index);
                for (owner, priority) in owners.iter_mut().zip(priorities) {
                    if priority > owner.0 {
                        *owner = (priority, member_index);
                    }
                }
                let member_count = member_index + 1;
                let count_owned = |index| owners.iter().filter(|owner| owner.1 == index).count();
                let even_share =
                    partition_count / member_count..=partition_count.div_ceil(member_count);
                prop_assert!((0..member_count).all(|index| even_share.contains(&count_owned(index))));
                prop_assert_eq!(count_owned(member_index), partition_count / member_count);
            }
        }
    }
}
