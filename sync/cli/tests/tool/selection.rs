//! `Tool::delete_selection`.

use crate::fixture::{CliFixture, DLQ, build_dead_letter};
use rabbitkit_cli::{Filter, Fingerprint, Selection, ToolError};
use rabbitkit_testkit::live::json;
use std::{
    ops::ControlFlow,
    sync::{Arc, atomic::AtomicBool},
};

#[test]
#[ignore = "needs RabbitMQ"]
fn delete_affects_only_the_selected_copies_and_reports_missing_ones() {
    let fixture = CliFixture::new();
    fixture.declare_queue("limited", json!({ "x-queue-type": "quorum", "x-delivery-limit": 0 }));
    let tool = fixture.create_tool().allow_republish();
    for queue in [DLQ, "limited"] {
        let build_message = |n| build_dead_letter(queue, n).message_id(format!("id-{n}"));
        fixture.publish_all([0, 1, 1, 1, 2, 3].map(build_message));
        let mut fingerprints = Vec::new();
        tool.inspect(queue, &Filter::new(), |_, dead_letter| {
            fingerprints.push(Fingerprint::compute(&dead_letter));
            Ok(ControlFlow::Continue(()))
        })
        .unwrap();
        let select = |indices: &[usize]| -> Selection {
            indices.iter().map(|index| fingerprints[*index]).collect()
        };

        let report = tool.delete_selection(queue, &select(&[1, 2, 4])).unwrap();
        assert_eq!(report.completed, select(&[1, 2, 4]));

        let cancelled_tool = tool.clone().stop_on(Arc::new(AtomicBool::new(true)));
        let report = cancelled_tool.delete_selection(queue, &select(&[0])).unwrap();
        assert!(matches!(report.stopped, Some(ToolError::Interrupted)));
        assert!(report.completed.is_empty() && report.not_found.is_empty());

        let report = tool.delete_selection(queue, &select(&[4, 5])).unwrap();
        assert_eq!((report.completed, report.not_found), (select(&[5]), select(&[4])));
        fixture.assert_contents(queue, [0, 1]);
    }
}
