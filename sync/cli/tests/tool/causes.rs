//! `CauseGroups`, without a broker.

use rabbitkit_cli::CauseGroups;
use rabbitkit_sync::{Bytes, DeadLetter, Message, Properties};

fn add_error(groups: &mut CauseGroups, error: &str) -> usize {
    let mut properties = Properties::default();
    properties.headers.insert("x-rabbitkit-error-message", error);
    let message = Message::from_wire(b"", b"", properties.encode().unwrap(), Bytes::new());
    groups.add(1, &DeadLetter::read(message))
}

#[test]
fn overflow_groups_keep_status_codes_apart_and_are_bounded() {
    let mut groups = CauseGroups::new();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1000 {
        let name: String = (0..12).map(|_| random.lowercase()).collect();
        add_error(&mut groups, &format!("no user {name}"));
    }
    let index = add_error(&mut groups, "HTTP 401 from billing");
    assert_eq!(add_error(&mut groups, "HTTP 401 from shipping"), index);
    assert_ne!(add_error(&mut groups, "HTTP 503 from billing"), index);
    for code in 0..3000 {
        add_error(&mut groups, &format!("error code {code}"));
    }
    assert_eq!(groups.as_slice().len(), 2001);
    assert_eq!(groups.as_slice().iter().map(|group| group.count).sum::<u64>(), 4003);
}
