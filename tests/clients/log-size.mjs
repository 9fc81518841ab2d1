// Reports the size of the PDS's sequencer.sqlite, as it is after a checkpoint.
import { DatabaseSync } from 'node:sqlite'

const { dataDir } = JSON.parse(process.env.PDS)
const database = new DatabaseSync(`${dataDir}/sequencer.sqlite`, { readOnly: true })
const size = database.prepare('select page_count * page_size as bytes from pragma_page_count, pragma_page_size')
console.log(JSON.stringify(size.get()?.bytes))
