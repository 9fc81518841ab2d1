// A loop of posts in @atproto/api that knows nothing of limits. A refusal would end it.
import { AtpAgent } from '@atproto/api'

const { publicUrl, accounts } = JSON.parse(process.env.PDS)
const agent = new AtpAgent({ service: publicUrl })
await agent.login({ identifier: accounts[0].handle, password: accounts[0].password })

let posts = 0
for (; posts < Number(process.env.POSTS); posts++) await agent.post({ text: `post ${posts}` })
console.log(JSON.stringify({ posts }))
